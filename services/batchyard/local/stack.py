"""The main loop of `batchyard serve`. It runs the whole stack here, and leaves no process or file behind."""

import contextlib
import gc
import logging
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from batchyard.broker.control_client import ControlClient
from batchyard.broker.file_errors import FileErrorPublisher
from batchyard.errors import BrokerUnavailable, SetupError
from batchyard.local import process_specs
from batchyard.local.announcer import Announcer
from batchyard.local.autoscaler import LocalAutoscaler, PerStage
from batchyard.local.controller import LocalController
from batchyard.local.folders import temporary_folder
from batchyard.local.installers import PackageInstallers
from batchyard.local.processes import GRACE_SECONDS, ProcessSet, ProcessSpec
from batchyard.local.rollout_log import RolloutLog
from batchyard.local.watcher import ResourceWatcher
from batchyard.messages import PoolSnapshot, ProcessReport, Stage
from batchyard.settings import Settings
from batchyard.system.hardware import usable_cpus, usable_memory
from batchyard.system.listening import check_port
from batchyard.telemetry import metric_files

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
POLL_CPU_SHARE = 0.005
"""The share of a core to spend on polling files. A thousand files are thus polled less often than one."""
MAX_POLL_INTERVAL_SECONDS = 1
GC_THRESHOLD = 100_000
"""How many new objects start a garbage collection.

With Python's default, walking the plan again and again takes a quarter of the time to read 10,000 models.
"""


def serve(targets: Sequence[str], settings: Settings) -> None:
    """Serve the models in these files, folders and hub ids until a signal arrives."""
    gc.set_threshold(GC_THRESHOLD)
    watcher = ResourceWatcher(targets, settings.claims_dir)
    _check_ports(settings)  # This fails before any process has started.
    with temporary_folder(None) as scratch, temporary_folder(settings.shm_dir) as shm:
        own_redis = {}
        if "redis_url" not in settings.model_fields_set:
            own_redis["redis"] = process_specs.redis(scratch / "redis.sock")
            settings = settings.model_copy(update={"redis_url": f"unix://{scratch / 'redis.sock'}"})
        LocalStack(watcher, settings.model_copy(update={"shm_dir": shm}), scratch, own_redis).run()


def _check_ports(settings: Settings) -> None:
    check_port(settings.host, settings.port)
    if settings.grpc_port == settings.port:
        raise SetupError(f"HTTP has port {settings.port}: choose another with --grpc-port")
    if settings.grpc_port:
        check_port(settings.host, settings.grpc_port, "--grpc-port")


class LocalStack:
    """Does on one machine what the operator and the kubelet do on a cluster.

    Each tick reloads changed files, scales the workers, starts or stops processes, advances the rollouts and
    publishes the registry. The main thread owns all of the state, and the signal handler only increments a
    counter. `own_redis` holds the Redis process to run, and is empty if the user has named a running Redis.
    """

    def __init__(
        self, watcher: ResourceWatcher, settings: Settings, scratch: Path, own_redis: dict[str, ProcessSpec]
    ) -> None:
        self._watcher, self._settings, self._scratch = watcher, settings, scratch
        self._own_redis = own_redis
        self._control = ControlClient(*settings.redis)
        self._file_errors = FileErrorPublisher(*settings.redis)
        self._installers = PackageInstallers(scratch)
        self._processes, self._controller = ProcessSet(), LocalController(self._installers.gate(watcher.plan))
        self._autoscaler = LocalAutoscaler(usable_cpus(), usable_memory())
        self._announcer = Announcer(
            settings.host, settings.port, has_keys=bool(settings.api_keys or settings.api_keys_file)
        )
        self._rollout_log = RolloutLog()
        self._signal_count, self._next_poll_at = 0, 0.0
        self._retired: set[str] = set()
        """The pools that have been retired, and whose files are still there."""

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._count_signal)
        try:
            self._wait_for_redis()
            while not self._signal_count:
                self._tick()
                time.sleep(TICK_SECONDS)
            log.info("stopping")
        finally:
            self._stop()

    def _tick(self) -> None:
        if time.monotonic() >= self._next_poll_at:
            self._poll_files()
        if self._installers.poll(time.monotonic()):
            self._apply_plan()
        if self._autoscaler.is_due(time.monotonic()):
            self._scale_workers()
        gateway = process_specs.gateway(self._settings, self._scratch)
        self._processes.reconcile({**self._own_redis, "gateway": gateway, **self._stage_specs()})
        self._remove_files_of_retired()
        with contextlib.suppress(BrokerUnavailable):  # The stages already log that Redis is down.
            self._advance_rollouts()
            self._file_errors.publish(self._watcher.errors)

    def _poll_files(self) -> None:
        started = time.process_time()
        if self._watcher.refresh():
            self._apply_plan()
        interval = (time.process_time() - started) / POLL_CPU_SHARE
        self._next_poll_at = time.monotonic() + min(interval, MAX_POLL_INTERVAL_SECONDS)

    def _apply_plan(self) -> None:
        self._controller.set_plan(self._installers.gate(self._watcher.plan))
        self._scale_workers()  # The last decision was made within the old bounds.

    def _advance_rollouts(self) -> None:
        @cache  # A pool's reports are read at most once a tick, and only if a model is waiting for them.
        def reports(pool: str) -> list[ProcessReport]:
            return self._control.pool_snapshot(pool).reports

        evidence = self._control.evidence()
        self._controller.observe(lambda pool: self._installers.up_to_date(pool, reports(pool)), evidence)
        self._publish()
        # Redis now refuses items for an unused pool, so a pool that is found empty stays empty.
        for pool in self._controller.unused_pools():
            if self._control.pool_snapshot(pool).is_empty:
                self._controller.retire(pool)
                self._retired.add(pool)
        self._rollout_log.update(self._controller.entries, evidence)
        self._announcer.announce(self._controller.entries, reports, time.monotonic())

    def _remove_files_of_retired(self) -> None:
        """Delete a retired pool's metrics and shared memory, once its processes have gone."""
        self._retired -= self._controller.pools.keys()
        for pool in list(self._retired):
            if not self._processes.is_stopping(partial(process_specs.is_of_pool, pool=pool)):
                self._retired.remove(pool)
                shutil.rmtree(self._settings.shm_dir / pool, ignore_errors=True)
                for stage in Stage:
                    metric_files.remove_stage(process_specs.metrics_dir(self._scratch), pool, stage)

    def _scale_workers(self) -> None:
        pools, snapshots = self._autoscaler.scalable(self._controller.pools), {}
        with contextlib.suppress(BrokerUnavailable):
            snapshots = {name: self._control.pool_snapshot(name) for name in pools}
        self._autoscaler.decide(pools, snapshots, self._worker_bytes(snapshots), time.monotonic())

    def _worker_bytes(self, snapshots: Mapping[str, PoolSnapshot]) -> PerStage:
        """Measure the first process of each stage, which has had the longest to load its processors."""
        busy = [name for name, snapshot in snapshots.items() if not snapshot.is_empty]
        sizes = self._processes.resident_bytes() if busy else {}
        return {
            (pool, stage): sizes.get(process_specs.process_name(pool, stage, 0), 0)
            for pool in busy
            for stage in Stage
        }

    def _stage_specs(self) -> dict[str, ProcessSpec]:
        pools, replicas = self._controller.pools, self._autoscaler.replicas
        return process_specs.stages(pools, self._settings, self._scratch, replicas)

    def _publish(self) -> None:
        self._control.publish(self._controller.entries, self._controller.plan.files)

    def _wait_for_redis(self) -> None:
        """Publish the first registry. Our own Redis gets 10 s to start; the user's must answer at once."""
        deadline = time.monotonic() + (10 if self._own_redis else 0)
        while True:
            self._processes.reconcile(self._own_redis)
            try:
                return self._publish()
            except BrokerUnavailable as error:
                if time.monotonic() >= deadline:
                    raise SetupError(str(error)) from None
            time.sleep(0.02)

    def _stop(self) -> None:
        """Stop the gateway, then the stages, then Redis, so that open requests are answered.

        A second signal kills whatever is left.
        """
        self._installers.stop()
        for remaining in ({**self._own_redis, **self._stage_specs()}, self._own_redis, {}):
            while not self._processes.stop_all_but(
                remaining, max_grace=0 if self._signal_count > 1 else GRACE_SECONDS
            ):
                time.sleep(0.02)

    def _count_signal(self, *_: object) -> None:
        self._signal_count += 1
