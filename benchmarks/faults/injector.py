"""Carries out a schedule of faults on a rig, in step with its callers."""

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
from benchmarks.faults.traffic import Callers, until, within
from benchmarks.processes import frozen, signal_all

REPLICAS = 2
AIM_SECONDS = 2
"""How long a fault waits for something to hit. Other faults may have brought the traffic to a halt."""
AIM_PAUSE_SECONDS = 0.001


class FaultInjector:
    def __init__(self, harness: Harness, journal: Journal) -> None:
        self._rig, self._journal = harness, journal
        self._redis_is_up = asyncio.Lock()
        self._lasting = 0
        self.injected: list[InjectedFault] = []

    def is_whole(self) -> bool:
        """No fault lasts, and every replica has a worker that has loaded a model."""
        return not self._lasting and all(len(self._working(stage)) == REPLICAS for stage in Stage)

    async def carry_out(self, faults: Sequence[PlannedFault], callers: Callers, requests: int) -> None:
        """Cancelling it thaws whatever is frozen."""
        async with asyncio.TaskGroup() as group:
            after_a_lone_one = False
            for fault in faults:
                if fault.alone or after_a_lone_one:
                    await until(lambda: callers.are_idle() and self.is_whole(), "a whole stack", pause=0.1)
                callers.allow(fault.request_range.stop)
                await callers.reach(fault.at)
                group.create_task(self._strike(fault, struck := asyncio.Event()))
                await struck.wait()
                after_a_lone_one = fault.alone
            callers.allow(requests)

    async def _strike(self, fault: PlannedFault, struck: asyncio.Event) -> None:
        self._lasting += 1
        async with self._harm(fault.kind) as hit:
            self.injected.append(InjectedFault(fault, time.perf_counter(), hit))
            struck.set()
            await asyncio.sleep(fault.kind.seconds)
        self._lasting -= 1

    def _harm(self, kind: FaultKind) -> AbstractAsyncContextManager[int]:
        """The harm lasts for the block, which is told how many items were hit."""
        if kind.stage:
            return self._harm_a_replica(kind, kind.stage)
        if kind.action in (FaultAction.DELETE_TENSORS, FaultAction.EMPTY_FOLDER):
            return self._delete_files(kind.action)
        return self._harm_redis(kind.action)

    @asynccontextmanager
    async def _harm_a_replica(self, kind: FaultKind, stage: Stage) -> AsyncIterator[int]:
        replica = await self._aim(stage)
        victims = list(replica) if kind.with_supervisor else [replica.worker]
        if kind.action is FaultAction.KILL:
            signal_all(signal.SIGKILL, victims)
            yield self._journal.running()[replica.worker.pid]
        else:
            with frozen(victims):
                yield self._journal.running()[replica.worker.pid]

    async def _aim(self, stage: Stage) -> stack.ReplicaProcesses:
        """One that is in the middle of an item, if there is one soon."""
        while True:
            replicas = await until(lambda: self._working(stage), f"a replica of {stage}", pause=0.05)
            caught = await within(AIM_SECONDS, partial(self._catch, replicas), AIM_PAUSE_SECONDS)
            if found := caught or next((each for each in replicas if _is_awake(each.worker)), None):
                return found

    def _catch(self, replicas: Sequence[stack.ReplicaProcesses]) -> stack.ReplicaProcesses | None:
        """Leaves its worker stopped, or the item might end before the fault's own signal came."""
        for each in replicas:
            if self._journal.running()[each.worker.pid] and _is_awake(each.worker):
                signal_all(signal.SIGSTOP, [each.worker])
                if self._journal.running()[each.worker.pid]:
                    return each
                signal_all(signal.SIGCONT, [each.worker])
        return None

    def _working(self, stage: Stage) -> list[stack.ReplicaProcesses]:
        known = self._journal.running()
        return [
            each
            for each in self._rig.served.replicas(stage)
            if each.worker.pid in known and _is_awake(each.worker)
        ]

    @asynccontextmanager
    async def _harm_redis(self, action: FaultAction) -> AsyncIterator[int]:
        redis = self._rig.redis
        async with self._redis_is_up:
            await within(AIM_SECONDS, redis.items, AIM_PAUSE_SECONDS)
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
            for file in self._rig.files():
                if action is FaultAction.EMPTY_FOLDER or file.suffix == shm.SUFFIX:
                    with suppress(FileNotFoundError):  # its reader was quicker
                        file.unlink()
                        deleted.append(file.suffix)
            return shm.SUFFIX in deleted

        await within(AIM_SECONDS, delete, AIM_PAUSE_SECONDS)
        yield deleted.count(shm.SUFFIX)


def _is_awake(process: psutil.Process) -> bool:
    try:
        return process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
