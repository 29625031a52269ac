"""Runs the whole stack on this machine, and leaves nothing behind."""

import contextlib
import logging
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from batchyard.broker.control_client import ControlClient
from batchyard.errors import BrokerUnavailable, SetupError
from batchyard.local import process_specs
from batchyard.local.announcer import Announcer
from batchyard.local.controller import LocalController
from batchyard.local.processes import ProcessSet, ProcessSpec
from batchyard.local.watcher import ResourceWatcher
from batchyard.messages import ProcessReport
from batchyard.settings import Settings
from batchyard.system.listening import listen

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
LOOKING_SHARE = 0.005
"""Of a core, for looking at the files: a thousand of them are looked at less often than one."""
LONGEST_LOOK_SECONDS = 1


def serve(targets: Sequence[str], settings: Settings) -> None:
    declarations = ResourceWatcher(targets, settings.claims_dir)
    listen(settings.host, settings.port).close()
    with _folder(None) as scratch, _folder(settings.shm_dir) as shm:
        services = {}
        if "redis_url" not in settings.model_fields_set:
            services["redis"] = process_specs.redis(scratch / "redis.sock")
            settings = settings.model_copy(update={"redis_url": f"unix://{scratch / 'redis.sock'}"})
        LocalStack(declarations, settings.model_copy(update={"shm_dir": shm}), scratch, services).run()


class LocalStack:
    def __init__(
        self,
        declarations: ResourceWatcher,
        settings: Settings,
        scratch: Path,
        services: dict[str, ProcessSpec],
    ) -> None:
        self._declarations, self._settings, self._scratch = declarations, settings, scratch
        self._services = services
        self._control = ControlClient(*settings.redis)
        self._children, self._fleet = ProcessSet(), LocalController(declarations.plan)
        self._announcer = Announcer(
            settings.host, settings.port, has_keys=bool(settings.api_keys or settings.api_keys_file)
        )
        self._signals, self._look_at = 0, 0.0

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._count_signal)
        try:
            self._reach_redis()
            while not self._signals:
                self._tick()
                time.sleep(TICK_SECONDS)
            log.info("stopping")
        finally:
            self._stop()

    def _tick(self) -> None:
        if time.monotonic() >= self._look_at:
            self._follow_files()
        gateway = process_specs.gateway(self._settings, self._scratch)
        self._children.keep({**self._services, "gateway": gateway, **self._stages()})
        with contextlib.suppress(BrokerUnavailable):  # the stages say so
            self._roll_out()

    def _follow_files(self) -> None:
        started = time.process_time()
        if self._declarations.refresh():
            self._fleet.follow(self._declarations.plan)
        rest = (time.process_time() - started) / LOOKING_SHARE
        self._look_at = time.monotonic() + min(rest, LONGEST_LOOK_SECONDS)

    def _roll_out(self) -> None:
        @cache  # a pool is surveyed at most once a tick, and only if some model has news to wait for
        def reports(pool: str) -> list[ProcessReport]:
            return self._control.pool_snapshot(pool).reports

        self._fleet.observe(reports)
        self._publish()
        # Redis now refuses items addressed to a spare pool, so one that is found empty stays empty.
        for pool in self._fleet.spare_pools():
            if self._control.pool_snapshot(pool).is_empty:
                self._fleet.retire(pool)
        self._announcer.announce(self._fleet.entries, reports, time.monotonic())

    def _stages(self) -> dict[str, ProcessSpec]:
        return process_specs.stages(self._fleet.pools, self._settings, self._scratch)

    def _publish(self) -> None:
        self._control.publish(self._fleet.entries, self._fleet.plan.files)

    def _reach_redis(self) -> None:
        """Our own gets a while to start. One that we were given must answer at once."""
        deadline = time.monotonic() + (10 if self._services else 0)
        while True:
            self._children.keep(self._services)
            try:
                return self._publish()
            except BrokerUnavailable as error:
                if time.monotonic() >= deadline:
                    raise SetupError(str(error)) from None
            time.sleep(0.02)

    def _stop(self) -> None:
        """The gateway goes first and Redis last, so open requests are answered. A second signal kills."""
        for remaining in ({**self._services, **self._stages()}, self._services, {}):
            while not self._children.stop_all_but(remaining, hurry=self._signals > 1):
                time.sleep(0.02)

    def _count_signal(self, *_: object) -> None:
        self._signals += 1


@contextlib.contextmanager
def _folder(parent: Path | None) -> Iterator[Path]:
    try:
        folder = tempfile.TemporaryDirectory(prefix="batchyard-", dir=parent)
    except OSError as error:
        raise SetupError(
            f"cannot make a folder in {parent or tempfile.gettempdir()}: {error.strerror}"
        ) from None
    with folder:
        yield Path(folder.name).absolute()
