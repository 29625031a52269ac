"""Keeps a process stocked: tells the cache what the queues, the registry and other replicas call for."""

import math
import time
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Generic, NamedTuple

from batchyard.broker.stage_client import QueueSnapshot, StageClient
from batchyard.errors import LoadError
from batchyard.messages import (
    LoadCommand,
    ModelState,
    ProcessReport,
    QueueHead,
    Revision,
    SourceResolution,
    Stage,
)
from batchyard.policy import replicas
from batchyard.policy.cache_policy import CacheLimits, Demand
from batchyard.policy.replicas import LoadDecision, WarmupState
from batchyard.policy.scheduler import WEIGHTS, FairShareUsage
from batchyard.settings import Settings
from batchyard.stage.heartbeat import Heartbeat, PoolRevisions
from batchyard.stage.models.cache import ModelCache
from batchyard.stage.models.entry import R
from batchyard.stage.models.resolver import SourceResolver
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tasks import loading
from batchyard.tensors.transport import TensorTransport

FRESH_SECONDS = 0.05
"""How long the other replicas' reports are taken as they were."""
ROLL_CALL_SECONDS = 6
"""Long enough for every live process to report to a Redis that has restarted."""
HELD_UP_SECONDS = 2
"""Longer than a process with work waiting goes without a look at it."""


class Stock(NamedTuple):
    """A snapshot's queues, less those that wait for a load here or elsewhere."""

    ready: list[tuple[QueueHead, Revision]]
    hopeless: list[tuple[QueueHead, LoadError]]


class Steward(Generic[R]):
    def __init__(
        self,
        work: StageClient,
        transport: TensorTransport,
        logbook: ActivityRecorder,
        settings: Settings,
        build: Callable[[loading.FetchedRevision], R],
        limits: Callable[[PoolRevisions], CacheLimits],
        on_change: Callable[[], None],
    ) -> None:
        self._work, self._settings, self._limits, self._on_change = work, settings, limits, on_change
        self._logbook, self._build = logbook, build
        self.heartbeat = Heartbeat(work, transport, logbook, self._report, self._follow)
        self.cache: ModelCache[R] = ModelCache(
            self._fetch, self._load, limits(self.heartbeat.roster), self._changed
        )
        self._checker = SourceResolver(self._check, self.heartbeat.hurry)
        mounted = settings.claims_dir.glob("*") if settings.claims_dir else ()
        self._claims = frozenset(folder.name for folder in mounted)
        self._colleagues: tuple[float, list[ProcessReport]] = -math.inf, []
        self._held_up: dict[str, float] = {}
        """When each revision was last passed over for want of room."""
        self._is_ready = self.is_leaving = False
        self._no_worse_since = math.inf
        self.no_gpu: str | None = None

    def is_held_up(self, revision: str, now: float) -> bool:
        return now - self._held_up.get(revision, -math.inf) < HELD_UP_SECONDS

    def note_held_up(self, revisions: Set[str], now: float) -> None:
        """The operator must hear of it before it takes their backlog for this stage's own."""
        recent = self._held_up_at(now)
        self._held_up = recent | dict.fromkeys(revisions, now)
        if revisions - recent.keys():
            self.heartbeat.hurry()

    def provide_for(self, snapshot: QueueSnapshot, ledger: FairShareUsage) -> Stock:
        """Starts the loads that waiting items need."""
        if snapshot.has_commands or snapshot.registry_version not in (None, self.heartbeat.roster.version):
            self.heartbeat.hurry()
        ours, hopeless, needs = [], [], dict[str, Demand]()
        for waiting in snapshot.queues:
            queue = waiting.queue
            is_unfit = not self._is_ready and not self.cache.is_ready(queue.revision)
            if is_unfit and replicas.ready_peers(queue, self._work.process, self._reports(snapshot.now)):
                continue
            revision = self._loadable(queue.revision)
            if isinstance(revision, LoadError):
                if not replicas.holders(queue, self._work.process, self._reports(snapshot.now)):
                    hopeless.append((waiting, revision))
            elif (stance := self._stance(waiting, snapshot.now)) is not LoadDecision.SKIP:
                items = waiting.length * WEIGHTS[waiting.front.priority]
                need = Demand(ledger.unserved_since(queue), items, may_preempt=stance is LoadDecision.LOAD)
                needs[revision.id] = need + needs[revision.id] if revision.id in needs else need
                ours.append((waiting, revision))
        self.cache.set_demand((revision for _, revision in ours), needs)
        return Stock(
            [(each, revision) for each, revision in ours if self.cache.is_ready(revision.id)], hopeless
        )

    def _loadable(self, id: str) -> Revision | LoadError:
        try:
            if why := self.cache.load_error(id):
                raise LoadError(why)
            return self.cache.revision(id) or self._work.read_revision(id)
        except LoadError as error:
            return LoadError(f"the model cannot be loaded: {error}")

    def _stance(self, waiting: QueueHead, now: float) -> LoadDecision:
        """Every worker loads what it sees, since processors are small."""
        if self._work.stage is not Stage.INFER or not self.cache.is_cold(waiting.queue.revision):
            return LoadDecision.LOAD
        return replicas.decide_load(waiting, self._work.process, self._reports(now), now)

    def _reports(self, now: float) -> list[ProcessReport]:
        if now - self._colleagues[0] >= FRESH_SECONDS:
            self._colleagues = now, self._work.peer_reports()
        return self._colleagues[1]

    def _report(self) -> ProcessReport:
        work, states = self._work, self.cache.states()
        return ProcessReport(
            work.stage,
            self._settings.template,
            states,
            work.shm_domain,
            work.process,
            self._checker.results(),
            self._claims,
            takes_more=self._has_warmed_up(states) and not self.is_leaving,
            is_leaving=self.is_leaving,
            held_up=frozenset(self._held_up_at(time.monotonic())),
            no_gpu=self.no_gpu,
            last_death=self._logbook.last_death,
        )

    def _held_up_at(self, now: float) -> dict[str, float]:
        return {id: when for id, when in self._held_up.items() if self.is_held_up(id, now)}

    def _has_warmed_up(self, states: Mapping[str, ModelState]) -> bool:
        """Once it has, it stays ready: a model that is added later must not stop a rollout or a drain."""
        roster, now = self.heartbeat.roster, time.monotonic()
        if self._is_ready or not roster.version or self.no_gpu:
            return self._is_ready
        warmth = replicas.warmup_state([each.id for each in roster.pinned], states, self._work.peer_reports)
        self._no_worse_since = (
            min(self._no_worse_since, now) if warmth is WarmupState.NO_WORSE_THAN_PEERS else math.inf
        )
        self._is_ready = warmth is WarmupState.WARM or now - self._no_worse_since >= ROLL_CALL_SECONDS
        if self._is_ready:
            self._logbook.ready()
        return self._is_ready

    def _follow(self, roster: PoolRevisions, orders: Sequence[LoadCommand]) -> None:
        if self._work.stage is Stage.PREPROCESS:
            self._checker.follow(roster.drafts)
        self.cache.limits = self._limits(roster)
        self.cache.set_registry(roster.revisions, roster.pinned, roster.successors)
        for order in orders:
            if revision := roster.revisions.get(order.revision):
                self.cache.apply_order(revision, load=order.load)

    def _changed(self) -> None:
        self.heartbeat.hurry()
        self._on_change()

    def _fetch(self, revision: Revision) -> loading.FetchedRevision:
        if why := self._logbook.refusal(revision.id):  # here, so that nothing is evicted for it
            raise LoadError(why)
        return loading.fetch(
            revision, self._settings, self._work.read_files, weights=self._work.stage is Stage.INFER
        )

    def _load(self, fetched: loading.FetchedRevision) -> R:
        with self._logbook.loading(fetched.revision.id):
            return self._build(fetched)

    def _check(self, draft: Revision) -> SourceResolution:
        return loading.resolve(draft, self._settings, self._work.read_files)
