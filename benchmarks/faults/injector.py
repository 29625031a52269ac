"""Injects a schedule of faults into a harness, in step with the traffic."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial

import psutil

from batchyard.messages import Stage
from batchyard.tensors import shm
from benchmarks import stack
from benchmarks.faults.harness import Harness
from benchmarks.faults.journal import Journal
from benchmarks.faults.schedule import FaultAction, FaultKind, InjectedFault, PlannedFault
from benchmarks.faults.traffic import ClosedLoopCallers, poll, wait_until
from benchmarks.processes import frozen, signal_all

REPLICAS = 2
TARGET_WAIT_SECONDS = 2
"""How long a fault waits for an item to hit. Other faults may have brought the traffic to a halt."""
TARGET_POLL_SECONDS = 0.001


class FaultInjector:
    """Kills and freezes processes, breaks Redis, and deletes tensor files.

    It runs on the callers' event loop, and holds their requests back so that every fault happens under load.
    It signals only the harness's own processes. `injected` records each fault, with how many items it hit.
    """

    def __init__(self, harness: Harness, journal: Journal) -> None:
        self._harness, self._journal = harness, journal
        self._redis_is_up = asyncio.Lock()
        self._active_faults = 0
        self.injected: list[InjectedFault] = []

    def is_healthy(self) -> bool:
        """Return whether no fault is active, and every replica has a worker that has loaded a model."""
        return not self._active_faults and all(len(self._live_replicas(stage)) == REPLICAS for stage in Stage)

    async def inject_all(
        self, faults: Sequence[PlannedFault], callers: ClosedLoopCallers, requests: int
    ) -> None:
        """Inject each fault at its point in the traffic. Cancelling this resumes whatever is frozen."""
        async with asyncio.TaskGroup() as group:
            previous_was_alone = False
            for fault in faults:
                if fault.alone or previous_was_alone:
                    await wait_until(
                        lambda: callers.is_idle() and self.is_healthy(), "a healthy stack", pause=0.1
                    )
                callers.allow(fault.request_range.stop)
                await callers.wait_until_sent(fault.at)
                group.create_task(self._inject(fault, has_begun := asyncio.Event()))
                await has_begun.wait()
                previous_was_alone = fault.alone
            callers.allow(requests)

    async def _inject(self, fault: PlannedFault, has_begun: asyncio.Event) -> None:
        self._active_faults += 1
        blocks = 0 if self._redis_is_up.locked() else self._harness.redis.blocks()
        async with self._apply(fault.kind) as hit:
            self.injected.append(InjectedFault(fault, time.perf_counter(), hit, blocks))
            has_begun.set()
            await asyncio.sleep(fault.kind.seconds)
        self._active_faults -= 1

    def _apply(self, kind: FaultKind) -> AbstractAsyncContextManager[int]:
        """Return a context manager in which the fault is active. It yields how many items were hit."""
        if kind.stage:
            return self._signal_replica(kind, kind.stage)
        if kind.action in (FaultAction.DELETE_TENSORS, FaultAction.EMPTY_FOLDER):
            return self._delete_files(kind.action)
        return self._break_redis(kind.action)

    @asynccontextmanager
    async def _signal_replica(self, kind: FaultKind, stage: Stage) -> AsyncIterator[int]:
        replica = await self._choose_replica(stage)
        targets = list(replica) if kind.with_supervisor else [replica.worker]
        if kind.action is FaultAction.KILL:
            signal_all(signal.SIGKILL, targets)
            yield self._journal.running()[replica.worker.pid]
        else:
            with frozen(targets):
                yield self._journal.running()[replica.worker.pid]

    async def _choose_replica(self, stage: Stage) -> stack.ReplicaProcesses:
        """Return a replica of the stage, preferably one that is in the middle of an item."""
        while True:
            replicas = await wait_until(
                lambda: self._live_replicas(stage), f"a replica of {stage}", pause=0.05
            )
            caught = await poll(
                TARGET_WAIT_SECONDS, partial(self._stop_busy_replica, replicas), TARGET_POLL_SECONDS
            )
            if found := caught or next((each for each in replicas if _is_running(each.worker)), None):
                return found

    def _stop_busy_replica(self, replicas: Sequence[stack.ReplicaProcesses]) -> stack.ReplicaProcesses | None:
        """Find a busy replica and leave its worker stopped, so that its item cannot end before the fault."""
        for each in replicas:
            if self._journal.running()[each.worker.pid] and _is_running(each.worker):
                signal_all(signal.SIGSTOP, [each.worker])
                if self._journal.running()[each.worker.pid]:
                    return each
                signal_all(signal.SIGCONT, [each.worker])
        return None

    def _live_replicas(self, stage: Stage) -> list[stack.ReplicaProcesses]:
        known = self._journal.running()
        return [
            each
            for each in self._harness.served.replicas(stage)
            if each.worker.pid in known and _is_running(each.worker)
        ]

    @asynccontextmanager
    async def _break_redis(self, action: FaultAction) -> AsyncIterator[int]:
        redis = self._harness.redis
        async with self._redis_is_up:
            await poll(TARGET_WAIT_SECONDS, redis.items, TARGET_POLL_SECONDS)
            items = redis.items()
            if action is FaultAction.FREEZE_REDIS:
                with frozen([redis.process()]):
                    yield items
            elif action is FaultAction.RESTART_REDIS:
                redis.kill()
                yield items
                await redis.start_again()
            elif action is FaultAction.FLUSH_REDIS:
                redis.client.flushall()
                yield items
            else:
                yield items if redis.client.client_kill_filter(_type="normal", skipme=True) else 0

    @asynccontextmanager
    async def _delete_files(self, action: FaultAction) -> AsyncIterator[int]:
        deleted = []

        def delete() -> bool:
            for file in self._harness.files():
                if action is FaultAction.EMPTY_FOLDER or file.suffix == shm.SUFFIX:
                    with suppress(FileNotFoundError):  # Its reader has already removed it.
                        file.unlink()
                        deleted.append(file.suffix)
            return shm.SUFFIX in deleted

        await poll(TARGET_WAIT_SECONDS, delete, TARGET_POLL_SECONDS)
        yield deleted.count(shm.SUFFIX)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
