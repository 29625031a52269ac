"""An infer process on a simulated clock. The cache and the policies are real, and the models are toys."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from batchyard.errors import DownloadsFull, LoadError
from batchyard.messages import (
    CustomCode,
    ModelState,
    Priority,
    Queue,
    QueueEntry,
    QueueHead,
    Revision,
    SharedBase,
)
from batchyard.policy import scheduler, turns
from batchyard.policy.cache_entries import CacheLimits, CachePhase, Demand
from batchyard.policy.costs import CostModel
from batchyard.stage.models.cache import ModelCache


@dataclass
class Toy:
    """A model that only takes time and memory.

    `id` is `MODEL` or `MODEL@REVISION`. `breaks` makes it fail in `fetch`, in `load`, or for lack of
    `memory`.
    """

    id: str
    nbytes: int = 100
    expected_bytes: int | None = None
    fetch_seconds: float = 0.01
    load_seconds: float = 0.3
    item_seconds: float = 0.005
    max_batch: int = 32
    max_wait: float = 0
    breaks: str | None = None
    custom: bool = False
    fixed_seconds: float = 0
    base: SharedBase | None = None
    base_id: str | None = None

    @property
    def revision(self):
        name = self.id.partition("@")[0]
        code = CustomCode("", "", {}) if self.custom else None
        return Revision(self.id, name, "pool", "", None, "auto", "auto", self.max_batch, code, self.max_wait)


@dataclass(eq=False)
class Request:
    model: str
    sent: float
    priority: Priority
    then: object
    """A function to call when the request ends, or None."""
    runs: int = 0
    ended: float | None = None
    error: str | None = None

    @property
    def seconds(self):
        return self.ended - self.sent


def fetch_nothing(revision):
    """Stand in for the download of a model that has no files and no base."""
    return SimpleNamespace(revision=revision, memory_bytes=0, base=None, base_id=None, release=lambda: None)


class World:
    """A discrete-event simulation of one infer process, which records its requests, loads and evictions.

    Tests `send` requests, and then `run` the clock. Everything happens on the calling thread.
    """

    def __init__(self, *toys, models=math.inf, nbytes=math.inf, downloads=math.inf):
        self.toys = {toy.id: toy for toy in toys}
        self.now, self.limits, self._downloads = 0.0, CacheLimits(models, nbytes), downloads
        self.cache = ModelCache(
            self._fetch, self._build, self.limits, lambda: self.at(0, self._step), self._clock, self._start
        )
        self.declared, self.pinned, self.successors = set(self.toys), [], []
        self.requests, self.loads, self.evictions, self.batches = [], [], [], []
        self.held, self.leases = set(), 0
        """The revisions that take memory, including those that are loading, and how many hold downloads."""
        self.most_models = self.most_bytes = 0
        self.running = None
        self._queues, self._events, self._numbers = defaultdict(deque), [], itertools.count()
        self._usage, self._costs = scheduler.FairShareUsage(), defaultdict(CostModel)
        self._turns = defaultdict(turns.TurnHistory)
        self._wake_at = math.inf
        self._heartbeat()

    def at(self, delay, action):
        """Schedule an action for `delay` seconds from now."""
        heapq.heappush(self._events, (self.now + delay, next(self._numbers), action))

    def run(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = end

    def send(self, model, count=1, priority=Priority.NORMAL, then=None):
        sent = [Request(model, self.now, priority, then) for _ in range(count)]
        self.requests += sent
        self._queues[model] += sent
        self.at(0, self._step)
        return sent[-1]

    def use(self, *models):
        """Send one request to each model in turn, with a pause after each answer. Return the last request."""
        for model in models:
            request = self.send(model)
            while request.ended is None:
                self.run(0.25)
            self.run(0.25)
        return request

    def keep_calling(self, pick, callers, seconds):
        """Simulate callers that each send again soon after an answer, and run until all are answered."""
        end = self.now + seconds

        def call():
            if self.now < end:
                self.send(pick(), then=partial(self.at, 0.01, call))

        for _ in range(callers):
            call()
        self.run(seconds + 300)

    def loaded(self):
        return {id for id, state in self.cache.states().items() if state.state == "loaded"}

    def _clock(self):
        return self.now

    def _heartbeat(self):
        pinned, successors = (
            [self.toys[id].revision for id in ids] for ids in (self.pinned, self.successors)
        )
        self.cache.set_registry(self.declared, pinned, successors)
        self.at(1, self._heartbeat)

    def _start(self, work):
        (slot,) = work.args
        if isinstance(slot, list):  # Evictions come in groups.
            return self.at(0.01, work)
        toy = self.toys[slot.revision.id]
        if slot.phase is CachePhase.LOADING:
            assert toy.id not in self.held, "it is loaded twice"
            self.held.add(toy.id)
            self.loads.append(toy.id)
            self.most_models = max(self.most_models, len({id.partition("@")[0] for id in self.held}))
            self.most_bytes = max(self.most_bytes, sum(self.toys[id].nbytes for id in self.held))
        seconds = {CachePhase.FETCHING: toy.fetch_seconds, CachePhase.LOADING: toy.load_seconds}
        return self.at(seconds[slot.phase], work)

    def _fetch(self, revision):
        toy, hold = self.toys[revision.id], [1]
        if toy.breaks == "fetch":
            raise LoadError("no such source")
        if self.leases >= self._downloads:
            raise DownloadsFull("the disk is full")
        self.leases += 1

        def release():
            self.leases -= hold.pop() if hold else 0

        expected = toy.nbytes if toy.expected_bytes is None else toy.expected_bytes
        return SimpleNamespace(
            revision=revision, memory_bytes=expected, release=release, base=toy.base, base_id=toy.base_id
        )

    def _build(self, files):
        toy = self.toys[files.revision.id]
        while toy.breaks == "memory" and self.cache.evict_for(toy.id, self.now):
            pass
        if toy.breaks:
            self.held.remove(toy.id)
            raise LoadError("no weights")

        def close():
            assert self.running != toy.id, "it is evicted while it runs"
            self.held.remove(toy.id)
            self.evictions.append((toy.id, loaded_model.batches))

        loaded_model = SimpleNamespace(
            memory_bytes=toy.nbytes, state=lambda: ModelState("loaded"), close=close, batches=0, base=toy.base
        )
        return loaded_model

    def _step(self):
        """Take one pass of the scheduling loop, unless a batch is running."""
        if self.running:
            return
        for id, requests in self._queues.items():
            if why := self.cache.load_error(id):
                self._end([requests.popleft() for _ in range(len(requests))], why)
        queues = [
            QueueHead(
                Queue("any", id, "x"),
                len(each),
                QueueEntry("", 1, 0, each[0].priority),
                each[0].sent,
                math.inf,
            )
            for id, each in self._queues.items()
            if each
        ]
        self._usage.observe(queues)
        demands = {
            each.queue.revision: Demand(self._usage.unserved_since(each.queue), each.length)
            for each in queues
        }
        self.cache.set_demand([self.toys[id].revision for id in demands], demands)
        candidates = [
            self._usage.candidate(each, toy.max_batch, toy.max_wait, self.now)
            for each in queues
            if self.cache.is_ready((toy := self.toys[each.queue.revision]).id)
        ]
        if chosen := scheduler.choose(candidates, self.now):
            self._run_batch(chosen.head.queue)
        elif queues:
            soon = min([self.now + 0.05, *map(scheduler.fill_deadline, candidates)])
            if not self.now < self._wake_at <= soon:
                self._wake_at = soon
                heapq.heappush(self._events, (soon, next(self._numbers), self._step))

    def _run_batch(self, queue):
        toy, waiting = self.toys[queue.revision], self._queues[queue.revision]
        self.cache.acquire(toy.id).batches += 1
        sizes = [1] * min(len(waiting), toy.max_batch)
        if self._usage.has_quiet_neighbour(queue, self.now):
            sizes = sizes[: self._turns[toy.id].short_turn_length(sizes)]
        batch = [waiting.popleft() for _ in range(self._costs[toy.id].fitting(sizes))]
        seconds, self.running = toy.fixed_seconds + toy.item_seconds * len(batch), toy.id
        self._usage.mark_served(queue, self.now)
        self.batches.append((self.now, toy.id, len(batch)))

        def finish():
            self.running = None
            self._costs[toy.id].record(len(batch), seconds)
            self._turns[toy.id].record(len(batch), seconds)
            self._usage.charge(queue, seconds, self.now)
            self.cache.release(toy.id)
            self._end(batch, None)
            self._step()

        self.at(seconds, finish)

    def _end(self, requests, error):
        for request in requests:
            request.runs += 1
            request.ended, request.error = self.now, error
            if request.then:
                request.then()
