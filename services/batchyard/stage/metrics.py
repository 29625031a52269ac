"""The Prometheus metrics of a stage process.

The values are kept in memory-mapped files, with prometheus_client's multiprocess mode. So they survive a
crash, and the supervisor can serve them while the process is busy. Any thread may count, since the library
has a lock.
"""

import fcntl
import itertools
import logging
import os
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, values

from batchyard.messages import StageTiming
from batchyard.telemetry.prometheus import SECONDS_BUCKETS, BulkHistogram

log = logging.getLogger(__name__)

MIN_FREE_DISK_BYTES = 2**20
"""No files are used on a fuller disk, because a write to a mapped page with no space behind it is fatal."""

_POOL, _STAGE, _MODEL = ("pool",), ("pool", "stage"), ("pool", "stage", "model")
_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
REGISTRY = CollectorRegistry()
"""This registry is never served, because a scrape reads the files."""


def _counter(name: str, help: str, labels: tuple[str, ...]) -> Counter:
    return Counter(f"batchyard_{name}", help, labels, registry=REGISTRY)


def _histogram(
    name: str, help: str, labels: tuple[str, ...], buckets: tuple[float, ...] = SECONDS_BUCKETS
) -> BulkHistogram:
    return BulkHistogram(f"batchyard_{name}", help, labels, registry=REGISTRY, buckets=buckets)


_WAIT = _histogram("stage_wait_seconds", "How long an item waited in the stage's queue", _MODEL)
_WORK = _histogram("stage_work_seconds", "How long the stage worked on an item, or on its batch", _MODEL)
_BATCH_SIZE = _histogram("batch_size", "The items of a batch that infer claimed", _MODEL, _SIZE_BUCKETS)
_BUSY = _counter("busy_seconds", "The time spent on all groups and batches", _MODEL)
_DEVICE_BUSY = _counter("device_busy_seconds", "The time in which infer ran at least one batch", _POOL)
_TOKENS = _counter("tokens", "The tokens that built-in models computed on", (*_MODEL, "kind"))
_FILLERS = _counter("filler_items", "The copies with which fixedSize filled batches", _MODEL)
_LOADS = _counter("cache_loads", "Loads of a model, or of its processor", (*_MODEL, "outcome"))
_LOAD_TIME = _histogram("cache_load_seconds", "How long a successful load took, without its download", _STAGE)
_EVICTIONS = _counter("cache_evictions", "Models or processors that left the cache", _MODEL)
_SENT = _counter("tensor_transfers", "Items whose tensors were meant for shared memory", (*_STAGE, "route"))
_RESTARTS = _counter("process_restarts", "Processes that died, hung or got stuck", _STAGE)

_pool = _stage = ""
"""The label values of this process. `start` sets them once, before the process has a second thread."""


class ModelMetrics:
    """The series of one model. Most are created at zero, so that Prometheus sees their first increase."""

    def __init__(self, model: str) -> None:
        self._labels = labels = _pool, _stage, model
        self._wait, self._work = _WAIT.labels(*labels), _WORK.labels(*labels)
        self._loads, self.failed_loads = _LOADS.labels(*labels, "ok"), _LOADS.labels(*labels, "failed")
        self.busy, self.evictions = _BUSY.labels(*labels), _EVICTIONS.labels(*labels)

    def record_load(self, seconds: float) -> None:
        self._loads.inc()
        _LOAD_TIME.labels(_pool, _stage).observe_all([seconds])

    def record_items(self, timings: Sequence[StageTiming]) -> None:
        self._wait.observe_all([each.wait / 1000 for each in timings])
        self._work.observe_all([each.work / 1000 for each in timings])

    def record_batch(self, items: int, fillers: int) -> None:
        _BATCH_SIZE.labels(*self._labels).observe_all([items])
        if fillers:
            _FILLERS.labels(*self._labels).inc(fillers)

    def record_tokens(self, real: int, padding: int) -> None:
        _TOKENS.labels(*self._labels, "input").inc(real)
        _TOKENS.labels(*self._labels, "padding").inc(padding)


@cache
def of(model: str) -> ModelMetrics:
    return ModelMetrics(model)


def count_device_time(seconds: float) -> None:
    _DEVICE_BUSY.labels(_pool).inc(seconds)


def count_transfer(items: int, *, shared: bool) -> None:
    _SENT.labels(_pool, _stage, "shared_memory").inc(items if shared else 0)
    _SENT.labels(_pool, _stage, "redis").inc(0 if shared else items)


def start(pool: str, stage: str, folder: Path | None, *, is_restart: bool) -> None:
    """Set up the metrics of a newly forked stage process.

    Without a writable folder, the values stay in memory and are never served.
    """
    global _pool, _stage
    _pool, _stage, in_memory = pool, stage, values.ValueClass
    try:
        if folder:
            _store_in(folder)
        # Creating series opens the file now, so that no item can fail later because the folder has gone.
        _LOAD_TIME.labels(pool, stage)
        _RESTARTS.labels(pool, stage).inc(is_restart)
    except OSError as error:
        values.ValueClass = in_memory
        log.warning("this process has no metrics: %s", error)


def _store_in(folder: Path) -> None:
    """Count in the files of a process that has gone, if any, so that restarts and scaling add no file."""
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < MIN_FREE_DISK_BYTES:
        raise OSError(f"{folder} is full")
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
    names = {os.getpid(): _reserve_name(folder)}  # A process that a model forks gets files of its own.
    values.ValueClass = values.MultiProcessValue(lambda: names.get(pid := os.getpid(), pid))  # type: ignore[no-untyped-call]


def _reserve_name(folder: Path) -> str:
    """Return the first numbered name that no live process of this stage has, and keep it until exit."""
    numbers = itertools.count()
    while True:
        name = f"{_pool}-{_stage}-{next(numbers)}"
        file = os.open(folder / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # No child inherits this kind of lock.
        except (BlockingIOError, PermissionError):
            os.close(file)
        else:
            return name
