"""Decides each stage's replicas from its backlog. The caller passes in the time and the last decision."""

import math
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from batchyard.messages import PoolSnapshot, Stage
from batchyard.resources.specs import PoolSpec, WorkerSpec

SCALE_UP_DELAY_SECONDS = 0.75
"""How long a backlog must last before a running stage scales up. A fast stage clears a burst sooner."""
MAX_STARTUP_SECONDS = 900
"""After this long, a replica that is not ready no longer keeps its stage from scaling down."""


@dataclass(frozen=True)
class PoolLoad:
    waiting: Mapping[Stage, Mapping[str, int]]
    """How many items are in each stage's queues, by revision."""
    claimed: Mapping[Stage, int]
    """How many items each stage is working on."""
    backpressured: Mapping[Stage, Set[str]] = field(default_factory=dict)
    """The revisions that each stage is skipping, because the next stage has no room for them."""
    in_use: Set[Stage] = frozenset()
    """The stages that need a replica even with no backlog: for an update, or for a recent request."""
    starting: Set[Stage] = frozenset()
    """The stages whose replicas must not be removed yet, because some are still starting."""
    is_loading: bool = False
    """Whether a model is loading. That keeps running stages awake, but wakes no other."""


class ScalingDecision(NamedTuple):
    """The replicas for one stage, and the history that the next decision needs."""

    replicas: int
    backlog: int
    last_needed: Mapping[int, float]
    """When each number of replicas was last needed."""
    short_since: float | None = None
    """Since when the stage has had fewer replicas than its backlog needs, or None."""
    scale_up_pending: bool = False
    """Whether the stage will scale up if its backlog lasts."""


def load_of(snapshot: PoolSnapshot, *, in_use: Set[Stage], starting: Set[Stage]) -> PoolLoad:
    """Sum up a pool's counts and reports. The caller adds what Redis does not know."""
    reports = snapshot.reports
    return PoolLoad(
        waiting=snapshot.waiting,
        claimed={stage: counts.claimed for stage, counts in snapshot.counts.items()},
        backpressured={
            stage: {id for each in reports if each.stage is stage for id in each.backpressured}
            for stage in Stage
        },
        in_use=in_use,
        starting=starting,
        is_loading=any(state.state == "loading" for each in reports for state in each.models.values()),
    )


def decide(
    spec: PoolSpec,
    current: Mapping[Stage, int],
    load: PoolLoad | None,
    previous: Mapping[Stage, ScalingDecision],
    now: float,
) -> dict[Stage, ScalingDecision]:
    """Give each stage the most replicas that it has needed in the last `idleSeconds`.

    A stage needs one replica for every `targetRequests` items of its backlog. It therefore scales up quickly
    and down slowly. A time that was not observed may have been busy, so with no `load`, or with no `previous`
    decision after a restart, the `current` replicas count as needed now.
    """
    if load is None:
        return {
            stage: ScalingDecision(_clamp(spec.stage(stage), replicas), 0, {replicas: now})
            for stage, replicas in current.items()
        }
    decisions, backlog = {}, backlogs(spec, current, load)
    for stage in Stage:
        bounds, replicas = spec.stage(stage), current[stage]
        last = previous.get(stage) or ScalingDecision(replicas, 0, {replicas: now})
        needed = _clamp(bounds, math.ceil(backlog[stage] / bounds.target_requests))
        short_since = _short_since(last, now) if needed > replicas else None
        is_pending = replicas > 0 and short_since is not None and now - short_since < SCALE_UP_DELAY_SECONDS
        floor = _floor(stage, replicas, last, load, backlog.total())
        needed = max(replicas if is_pending else needed, floor)
        last_needed = {count: at for count, at in last.last_needed.items() if now - at < spec.idle_seconds}
        last_needed[needed] = now
        decisions[stage] = ScalingDecision(
            _clamp(bounds, max(last_needed)), backlog[stage], last_needed, short_since, is_pending
        )
    return decisions


def backlogs(spec: PoolSpec, current: Mapping[Stage, int], load: PoolLoad) -> Counter[Stage]:
    """Count each item toward its bottleneck, which may be a later stage than the one that it waits for."""

    def is_behind(stage: Stage, revision: str) -> bool:
        """Return whether the queue would still be above its target after one more claim of the same size."""
        capacity = spec.stage(stage).target_requests * current[stage] + load.claimed[stage]
        return load.waiting[stage].get(revision, 0) > capacity

    def bottleneck(stage: Stage, revision: str) -> Stage:
        if stage.next_stage is None:
            return stage
        later = bottleneck(stage.next_stage, revision)
        is_blocked = revision in load.backpressured.get(stage, ()) or is_behind(later, revision)
        return later if is_blocked else stage

    counts = Counter(load.claimed)
    for stage in Stage:
        for revision, count in load.waiting[stage].items():
            counts[bottleneck(stage, revision)] += count
    return counts


def _short_since(last: ScalingDecision, now: float) -> float:
    return now if last.short_since is None else last.short_since


def _floor(stage: Stage, replicas: int, last: ScalingDecision, load: PoolLoad, pool_items: int) -> int:
    """Return the replicas that a stage needs whatever its own backlog is.

    It needs one while the pool is in use. While replicas are starting it keeps all that the autoscaler has
    asked for, but not any that were added by hand.
    """
    starting = min(replicas, last.replicas) if stage in load.starting else 0
    is_in_use = pool_items or stage in load.in_use or (replicas and (load.starting or load.is_loading))
    return max(starting, 1 if is_in_use else 0)


def _clamp(bounds: WorkerSpec, replicas: int) -> int:
    return max(bounds.min_replicas, min(replicas, bounds.max_replicas))
