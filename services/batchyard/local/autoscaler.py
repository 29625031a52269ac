"""Decides how many preprocess and postprocess workers each local pool runs. It does no I/O.

The rule comes from `batchyard.registry.autoscaling`, as the operator's does. This module sets the bounds that
suit one machine. Infer keeps its `minReplicas`, because another copy of it would share the same device. No
stage goes to zero, and none grows beyond its share of the machine's cores and memory.
"""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from batchyard.local.planner import LocalPoolPlan
from batchyard.messages import PoolSnapshot, Stage, loaded_in
from batchyard.registry import autoscaling
from batchyard.registry.autoscaling import MAX_STARTUP_SECONDS, PoolLoad, ScalingDecision
from batchyard.resources.specs import PoolSpec

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1
"""How often the backlogs are read, unless a stage is about to scale up."""
CORE_SHARE = 0.5
"""The share of the cores that each worker stage may take.

On two cores neither stage grows, since infer, the gateway and Redis need those cores too.
"""
MEMORY_SHARE = 0.125
"""The share of the memory that each worker stage may take. The models in infer may take 70% of it."""

PerStage = Mapping[tuple[str, Stage], int]
"""A number for each pool and stage."""


@dataclass
class _ScalingHistory:
    """The replicas of one pool, and what its next decision needs to know."""

    replicas: dict[Stage, int]
    min_replicas: dict[Stage, int]
    decisions: dict[Stage, ScalingDecision] = field(default_factory=dict)
    grew_at: dict[Stage, float] = field(default_factory=dict)

    def has_grown(self, stage: Stage) -> bool:
        return self.replicas[stage] > self.min_replicas[stage]


class LocalAutoscaler:
    """The counterpart of the operator's `Autoscaler`, for all pools. The main thread of `serve` owns it.

    Whenever `is_due`, the caller reads a snapshot of each of the `scalable` pools, and passes them to
    `decide`. The result is in `replicas`.
    """

    def __init__(self, cores: int, memory: int) -> None:
        self._stage_cores, self._stage_memory = int(cores * CORE_SHARE), int(memory * MEMORY_SHARE)
        self._pools: dict[str, _ScalingHistory] = {}
        self._decided_at = -math.inf

    @property
    def replicas(self) -> PerStage:
        """The processes to run. A pool that cannot scale is left out."""
        return {(name, stage): pool.replicas[stage] for name, pool in self._pools.items() for stage in Stage}

    def is_due(self, now: float) -> bool:
        decisions = (each for pool in self._pools.values() for each in pool.decisions.values())
        return now >= self._decided_at + INTERVAL_SECONDS or any(each.scale_up_pending for each in decisions)

    def scalable(self, pools: Mapping[str, LocalPoolPlan]) -> dict[str, LocalPoolPlan]:
        """Return the pools whose bounds leave room for more workers."""
        return {
            name: pool
            for name, pool in pools.items()
            if any(pool.max_replicas(stage, self._stage_cores) > pool.min_replicas(stage) for stage in Stage)
        }

    def decide(
        self,
        plans: Mapping[str, LocalPoolPlan],
        snapshots: Mapping[str, PoolSnapshot],
        worker_bytes: PerStage,
        now: float,
    ) -> None:
        """Scale these pools, and forget any other. A pool with no snapshot keeps its workers.

        `worker_bytes` is the memory that one process of a stage takes, where that is known.
        """
        self._pools = {name: self._history_of(name, plan) for name, plan in plans.items()}
        self._decided_at = now
        # Each pool sees the decisions before it. Otherwise all could grow at once, and then all give way.
        for name, pool in self._pools.items():
            load = _load_of(snapshots[name], pool, now) if name in snapshots else None
            spec = self._bounded_spec(name, plans[name], worker_bytes)
            pool.decisions = autoscaling.decide(spec, pool.replicas, load, pool.decisions, now)
            for stage, decision in pool.decisions.items():
                if decision.replicas > pool.replicas[stage]:
                    pool.grew_at[stage] = now
                if decision.replicas != pool.replicas[stage]:
                    message = "%s: scaling %s from %d to %d, with a backlog of %d"
                    log.info(message, name, stage, pool.replicas[stage], decision.replicas, decision.backlog)
                    pool.replicas[stage] = decision.replicas

    def _history_of(self, name: str, plan: LocalPoolPlan) -> _ScalingHistory:
        """Return a pool's history. An edit of `minReplicas` clears it, so that a lower one applies now."""
        min_replicas = {stage: plan.min_replicas(stage) for stage in Stage}
        if (known := self._pools.get(name)) and known.min_replicas == min_replicas:
            return known
        return _ScalingHistory(dict(min_replicas), min_replicas)

    def _bounded_spec(self, name: str, plan: LocalPoolPlan, worker_bytes: PerStage) -> PoolSpec:
        """Return the spec with this machine's bounds. The pools that have grown share the machine equally."""
        stages = {}
        for stage in Stage:
            sharers = 1 + sum(pool.has_grown(stage) for other, pool in self._pools.items() if other != name)
            limit = self._stage_cores // sharers
            if size := worker_bytes.get((name, stage)):
                # A worker's size varies with its items, so memory stops growth but removes no worker.
                fitting = self._stage_memory // sharers // size
                limit = min(limit, max(fitting, self._pools[name].replicas[stage]))
            stages[stage.value] = plan.spec.stage(stage).model_copy(
                update={
                    "min_replicas": plan.min_replicas(stage),
                    "max_replicas": plan.max_replicas(stage, limit),
                }
            )
        return plan.spec.model_copy(update=stages)


def _load_of(snapshot: PoolSnapshot, pool: _ScalingHistory, now: float) -> PoolLoad:
    """Sum up a pool's load, without the items that wait for their processor to load.

    More workers would only repeat that load, and take the cores from it.
    """
    reports, waiting = snapshot.reports, dict(snapshot.waiting)
    for stage in (Stage.PREPROCESS, Stage.POSTPROCESS):
        loaded = {id: count for id, count in waiting[stage].items() if stage in loaded_in(id, reports)}
        waiting[stage] = Counter(loaded)
    ready = Counter(report.stage for report in reports if report.accepts_work)
    starting = {
        stage
        for stage, grew_at in pool.grew_at.items()
        if ready[stage] < pool.replicas[stage] and now - grew_at < MAX_STARTUP_SECONDS
    }
    return autoscaling.load_of(snapshot._replace(waiting=waiting), in_use=set(), starting=starting)
