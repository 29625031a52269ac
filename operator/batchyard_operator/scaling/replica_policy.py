"""Decides how many replicas each stage gets. Pure: it is given the time and what it returned before."""

import math
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from batchyard.messages import Stage
from batchyard.resources.specs import PoolSpec, WorkerSpec

STANDING_SECONDS = 0.75
"""How long a backlog must stand before it adds to running replicas. A burst passes a quick stage sooner."""


@dataclass(frozen=True)
class PoolLoad:
    waiting: Mapping[Stage, Mapping[str, int]]
    """The items in each stage's queues, by revision."""
    held: Mapping[Stage, int]
    held_up: Mapping[Stage, Set[str]] = field(default_factory=dict)
    """The revisions that a stage passes over, because the following one has no room."""
    wanted: Set[Stage] = frozenset()
    """Those that are in use besides: for an update, or a request that came and went between two looks."""
    starting: Set[Stage] = frozenset()
    is_loading: bool = False
    """Like a start, a load is not cut short by sleep, and wakes nothing."""


class ScalingDecision(NamedTuple):
    replicas: int
    backlog: int
    needs: Mapping[int, float]
    """When each number of replicas was last needed."""
    short_since: float | None = None
    """Since when it has had fewer than its backlog needs."""
    is_unsure: bool = False
    """It needs more, if its backlog stands."""


def decide(
    spec: PoolSpec,
    current: Mapping[Stage, int],
    load: PoolLoad | None,
    before: Mapping[Stage, ScalingDecision],
    now: float,
) -> dict[Stage, ScalingDecision]:
    """The most replicas that were needed in the last `idleSeconds`: so up at once, and down late.

    What we did not see may have been busy. With no `load`, or nothing `before` as after a restart, the
    `current` replicas are taken to be needed now.
    """
    if load is None:
        return {
            stage: ScalingDecision(_within(spec.stage(stage), has), 0, {has: now})
            for stage, has in current.items()
        }
    scales, blamed = {}, backlogs(spec, current, load)
    for stage in Stage:
        bounds, has = spec.stage(stage), current[stage]
        last = before.get(stage) or ScalingDecision(has, 0, {has: now})
        needed = _within(bounds, math.ceil(blamed[stage] / bounds.target_requests))
        short_since = _short_since(last, now) if needed > has else None
        is_unsure = has > 0 and short_since is not None and now - short_since < STANDING_SECONDS
        needed = max(has if is_unsure else needed, _fewest(stage, has, last, load, blamed.total()))
        needs = {count: at for count, at in last.needs.items() if now - at < spec.idle_seconds}
        needs[needed] = now
        scales[stage] = ScalingDecision(
            _within(bounds, max(needs)), blamed[stage], needs, short_since, is_unsure
        )
    return scales


def backlogs(spec: PoolSpec, current: Mapping[Stage, int], load: PoolLoad) -> Counter[Stage]:
    """Counts each item toward the stage that holds it up, which may be later than the one that it is in."""

    def is_behind(stage: Stage, revision: str) -> bool:
        """More waits for it than it is meant to have, after it has taken as much again as it holds."""
        room = spec.stage(stage).target_requests * current[stage] + load.held[stage]
        return load.waiting[stage].get(revision, 0) > room

    def bottleneck(stage: Stage, revision: str) -> Stage:
        following = stage.next_stage
        if following is None:
            return stage
        later = bottleneck(following, revision)
        is_in_the_way = revision in load.held_up.get(stage, ()) or is_behind(later, revision)
        return later if is_in_the_way else stage

    blamed = Counter(load.held)
    for stage in Stage:
        for revision, count in load.waiting[stage].items():
            blamed[bottleneck(stage, revision)] += count
    return blamed


def _short_since(last: ScalingDecision, now: float) -> float:
    return now if last.short_since is None else last.short_since


def _fewest(stage: Stage, has: int, last: ScalingDecision, load: PoolLoad, items: int) -> int:
    """Whatever its own backlog: one while the pool is in use, and all that we have asked to start."""
    starting = min(has, last.replicas) if stage in load.starting else 0  # not those added by hand
    is_in_use = items or stage in load.wanted or (has and (load.starting or load.is_loading))
    return max(starting, 1 if is_in_use else 0)


def _within(bounds: WorkerSpec, replicas: int) -> int:
    return max(bounds.min_replicas, min(replicas, bounds.max_replicas))
