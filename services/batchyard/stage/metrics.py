"""What a stage counts for Prometheus.

The counts lie in mapped files, so they outlast the process, and its supervisor can serve them while it is busy.
"""

import logging
import os
import shutil
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, values

from batchyard.messages import StageTiming
from batchyard.telemetry.prometheus import SECONDS_BUCKETS, BulkHistogram

log = logging.getLogger(__name__)

LEAST_ROOM_BYTES = 2**20
"""A mapped page that a full disk cannot give is a bus error."""

_POOL, _STAGE, _MODEL = ("pool",), ("pool", "stage"), ("pool", "stage", "model")
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
REGISTRY = CollectorRegistry()
"""Never served: a scrape reads the files."""


def _counter(name: str, help: str, labels: tuple[str, ...]) -> Counter:
    return Counter(f"batchyard_{name}", help, labels, registry=REGISTRY)


def _histogram(
    name: str, help: str, labels: tuple[str, ...], buckets: tuple[float, ...] = SECONDS_BUCKETS
) -> BulkHistogram:
    return BulkHistogram(f"batchyard_{name}", help, labels, registry=REGISTRY, buckets=buckets)


_WAIT = _histogram("stage_wait_seconds", "How long an item stood in the stage's queue", _MODEL)
_WORK = _histogram("stage_work_seconds", "How long the stage worked on an item, or on its batch", _MODEL)
_BATCH = _histogram("batch_size", "The items of a batch that infer claimed", _MODEL, _SIZES)
_BUSY = _counter("busy_seconds", "The time of all groups and batches", _MODEL)
_DEVICE = _counter("device_busy_seconds", "The time in which infer ran at least one batch", _POOL)
_TOKENS = _counter("tokens", "The tokens that built-in models computed on", (*_MODEL, "kind"))
_FILLERS = _counter("filler_items", "The copies with which fixedSize filled batches", _MODEL)
_LOADS = _counter("cache_loads", "Loads of a model, or of its processor", (*_MODEL, "outcome"))
_LOADING = _histogram("cache_load_seconds", "How long a load that worked took, less its download", _STAGE)
_EVICTIONS = _counter("cache_evictions", "Models or processors that left the cache", _MODEL)
_SENT = _counter("tensor_transfers", "Items whose tensors were meant for shared memory", (*_STAGE, "route"))
_RESTARTS = _counter("process_restarts", "Processes that died, hung or got stuck", _STAGE)

_pool = _stage = ""


class ModelMetrics:
    """One model's series. Most start at zero, so that Prometheus sees their first step."""

    def __init__(self, model: str) -> None:
        labels = _pool, _stage, model
        self._wait, self._work, self.busy = (
            _WAIT.labels(*labels),
            _WORK.labels(*labels),
            _BUSY.labels(*labels),
        )
        self._loads, self.failed_loads = _LOADS.labels(*labels, "ok"), _LOADS.labels(*labels, "failed")
        self.evictions, self._labels = _EVICTIONS.labels(*labels), labels

    @cached_property
    def _batch(self) -> BulkHistogram:
        return _BATCH.labels(*self._labels)

    def loaded(self, seconds: float) -> None:
        self._loads.inc()
        _LOADING.labels(_pool, _stage).observe(seconds)

    def passed_on(self, timings: Sequence[StageTiming]) -> None:
        self._wait.observe_all([each.wait / 1000 for each in timings])
        self._work.observe_all([each.work / 1000 for each in timings])

    def batch(self, items: int, fillers: int) -> None:
        self._batch.observe(items)
        if fillers:
            _FILLERS.labels(*self._labels).inc(fillers)

    def tokens(self, real: int, padding: int) -> None:
        _TOKENS.labels(*self._labels, "input").inc(real)
        _TOKENS.labels(*self._labels, "padding").inc(padding)


@cache
def of(model: str) -> ModelMetrics:
    return ModelMetrics(model)


def count_device_time(seconds: float) -> None:
    _DEVICE.labels(_pool).inc(seconds)


def count_transfer(*, shared: bool) -> None:
    _SENT.labels(_pool, _stage, "shared_memory").inc(shared)
    _SENT.labels(_pool, _stage, "redis").inc(not shared)


def start(pool: str, stage: str, folder: Path | None, *, is_restart: bool) -> None:
    """Call in a supervisor's child. With no folder, or none that can be written, nothing reads the counts."""
    global _pool, _stage
    _pool, _stage, in_memory = pool, stage, values.ValueClass
    try:
        if folder:
            _count_in(folder)
        # One series of each type opens its file now, so that no item fails for a folder that has gone.
        _LOADING.labels(pool, stage)
        _RESTARTS.labels(pool, stage).inc(is_restart)
    except OSError as error:
        values.ValueClass = in_memory
        log.warning("this process has no metrics: %s", error)


def _count_in(folder: Path) -> None:
    """In the files of the supervisor's last child, so that deaths neither reset the counts nor add files."""
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < LEAST_ROOM_BYTES:
        raise OSError(f"{folder} is full")
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
    names = {os.getpid(): f"supervisor{os.getppid()}"}  # what a model forks must write elsewhere
    values.ValueClass = values.MultiProcessValue(lambda: names.get(pid := os.getpid(), pid))  # type: ignore[no-untyped-call]
