"""Finds the candidates that wait for their examples, has them tested, and records the verdicts in Redis."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from batchyard.broker.rollout_client import RolloutClient
from batchyard.errors import BrokerUnavailable
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.rollouts.examples_calls import ExampleCaller
from batchyard.messages import RolloutCandidate, RolloutPhase, ServedModel

log = logging.getLogger(__name__)

MAX_TESTS_PER_POOL = 8
MAX_STARTING_TESTS = 64
"""The limit for all pools together. A test counts for `START_SECONDS`, so a slow pool delays no other."""
START_SECONDS = 1
RENEW_SECONDS = 1
RETRY_SECONDS, MAX_RETRY_SECONDS = 0.05, 2
LOADING_POLL_SECONDS = 0.2
"""How often the registry is read while a candidate is loading, so that its test starts soon after."""


class ExampleRunner:
    """Tests each candidate in the phase `EXAMPLES`, on the gateway's event loop.

    Every gateway keeps a task for each such candidate, and the one that gets the lease in Redis runs the
    test. The others keep asking, so they take over if that gateway dies. A task ends only when the registry
    has moved on, so a verdict that Redis has lost is recorded again.
    """

    def __init__(self, registry: RegistryCache, evidence: RolloutClient, caller: ExampleCaller) -> None:
        self._registry, self._evidence, self._caller = registry, evidence, caller
        self._tasks: dict[str, asyncio.Task[None]] = {}
        """The task of each candidate, by its id."""
        self._pool_slots: dict[str, asyncio.Semaphore] = {}
        self._starting_slots = asyncio.Semaphore(MAX_STARTING_TESTS)
        self._changed = asyncio.Event()

    def on_registry_change(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        try:
            while True:
                await self._changed.wait()
                self._changed.clear()
                assert self._registry.snapshot
                models = self._registry.snapshot.models
                updating = [(each, each.candidate) for each in models if each.candidate and not each.error]
                self._follow([each for each in updating if each[1].phase is RolloutPhase.EXAMPLES])
                if any(candidate.phase is RolloutPhase.LOADING for _, candidate in updating):
                    await self._poll_until_changed()
        finally:
            self._follow([])

    async def _poll_until_changed(self) -> None:
        while not self._changed.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), LOADING_POLL_SECONDS)
            if not self._changed.is_set():
                await self._registry.latest()

    def _follow(self, waiting: list[tuple[ServedModel, RolloutCandidate]]) -> None:
        """Start a task for each candidate that has none, and cancel those of all other candidates."""
        for id in self._tasks.keys() - {candidate.id for _, candidate in waiting}:
            self._tasks.pop(id).cancel()
        self._pool_slots = {
            pool: self._pool_slots.get(pool) or asyncio.Semaphore(MAX_TESTS_PER_POOL)
            for pool in {candidate.revision.pool for _, candidate in waiting}
        }
        for model, candidate in waiting:
            if candidate.id not in self._tasks:
                self._tasks[candidate.id] = asyncio.create_task(self._attend(model, candidate))

    async def _attend(self, model: ServedModel, candidate: RolloutCandidate) -> None:
        has_verdict, failure, pause = False, None, RETRY_SECONDS
        while True:
            try:
                async with self._slot(candidate.revision.pool):
                    if await self._evidence.lease_examples(candidate.id):
                        if not has_verdict:
                            has_verdict, failure = await self._test_under_lease(model, candidate)
                        if has_verdict:
                            await self._evidence.record_examples(candidate.id, failure)
            except BrokerUnavailable:  # The dispatcher logs the outage.
                pass
            except Exception:
                log.exception("%s: the examples of revision %s could not be run", model.name, candidate.name)
                pause = MAX_RETRY_SECONDS
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_RETRY_SECONDS)

    async def _test_under_lease(
        self, model: ServedModel, candidate: RolloutCandidate
    ) -> tuple[bool, str | None]:
        """Return whether the test ended before another gateway took the lease, and its failure, if any."""
        test = asyncio.create_task(self._caller.test(model, candidate))
        try:
            while not (await asyncio.wait([test], timeout=RENEW_SECONDS))[0]:
                with contextlib.suppress(BrokerUnavailable):
                    if not await self._evidence.lease_examples(candidate.id):
                        return False, None
            return True, test.result()
        finally:
            test.cancel()

    @contextlib.asynccontextmanager
    async def _slot(self, pool: str) -> AsyncIterator[None]:
        """Hold one of the pool's slots throughout, and one of the shared slots at first."""
        async with self._pool_slots[pool]:
            await self._starting_slots.acquire()
            start = asyncio.create_task(asyncio.sleep(START_SECONDS))
            start.add_done_callback(lambda _: self._starting_slots.release())
            try:
                yield
            finally:
                start.cancel()
