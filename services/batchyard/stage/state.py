"""The state that the main thread and the heartbeat thread of a stage process share."""

import math
import threading
from collections.abc import Sequence, Set

from batchyard.messages import OtherDomains, ServedModel

BACKPRESSURE_SECONDS = 2
"""How long a revision counts as backpressured after the scheduler last skipped it.

This is longer than a process with waiting work ever goes without polling its queues.
"""


class PoolRevisions:
    """One pool's part of one version of the registry. It is never changed after it is built."""

    def __init__(self, pool: str, version: str | None = None, models: Sequence[ServedModel] = ()) -> None:
        self.version = version
        """The registry's version, or None if the registry has not been read yet."""
        ours = [(model, each) for model in models for each in model.revisions if each.pool == pool]
        self.loadable = {each.id: each for model, each in ours if each is not model.draft}
        self.pinned = [each for model, each in ours if each is model.revision and model.pinned]
        """The serving revisions that must stay loaded."""
        self.successors = [each for model, each in ours if each is model.successor]
        """The updates that take over once every stage has loaded them."""
        self.drafts = [each for model, each in ours if each is model.draft]
        """The revisions that cannot be loaded yet, because their source has not been resolved."""
        self.bases = frozenset(each.base for each in self.loadable.values() if each.base)
        """The sources of which the pool has fine-tunes."""
        self.model_names = frozenset(model.name for model, _ in ours)
        self.has_several_models = len(self.model_names) > 1
        """Whether the pool serves more than one model."""


class SharedState:
    """The facts about a stage process that one thread writes and another reads.

    Each field has a single writer, which replaces the value and never changes it in place. Any thread may
    therefore read a field without a lock.
    """

    def __init__(self, pool: str) -> None:
        # The heartbeat thread writes these.
        self.revisions = PoolRevisions(pool)
        self.other_domains = OtherDomains()
        self.has_older_stages = True
        """Whether the pool may have a process of release 0.1.0, which must be able to read our tensors."""
        self.is_ready = False
        """Whether the process has read the registry and warmed up. It never becomes false again."""

        # The main thread writes these.
        self.is_draining = False
        """Whether the process has been told to stop."""
        self._backpressured_at: dict[str, float] = {}

        self.heartbeat_due = threading.Event()
        """Any thread sets this to have the next heartbeat sent at once.

        A heartbeat also notifies the process if work is waiting.
        """

    def mark_backpressured(self, revisions: Set[str], now: float) -> None:
        """Record that the next stage has no room for these revisions.

        A new case is reported at once, or the autoscaler would take its backlog to mean that this stage is
        too slow.
        """
        recent = self.backpressured(now)
        self._backpressured_at = recent | dict.fromkeys(revisions, now)
        if revisions - recent.keys():
            self.heartbeat_due.set()

    def is_backpressured(self, revision: str, now: float) -> bool:
        return now - self._backpressured_at.get(revision, -math.inf) < BACKPRESSURE_SECONDS

    def backpressured(self, now: float) -> dict[str, float]:
        """Return each backpressured revision, with the time at which the scheduler last skipped it."""
        return {id: at for id, at in self._backpressured_at.items() if now - at < BACKPRESSURE_SECONDS}
