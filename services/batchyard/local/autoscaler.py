"""Decides how many preprocess and postprocess workers each local pool runs. It does no I/O.

The rule comes from `batchyard.registry.autoscaling`, as the operator's does. This module sets the bounds that
suit one machine. Infer keeps its `minReplicas`, because another copy of it would share the same device. No
stage goes to zero. A `maxReplicas` that is left out follows the size of the machine.
"""

import logging
import math
from collections import Counter
from collections.abc import Mapping

from batchyard.local.planner import LocalPoolPlan
from batchyard.messages import PoolSnapshot, Stage, loaded_in
from batchyard.registry import autoscaling
from batchyard.registry.autoscaling import MAX_STARTUP_SECONDS, PoolLoad, ScalingDecision
from batchyard.resources.specs import PoolSpec

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1
"""How often the backlogs are read, unless a stage is about to scale up."""
MEMORY_PER_WORKER = 2 * 2**30
"""The memory that the machine needs for each worker of a stage. Most of it is left for the models."""

_WORKERS = (Stage.PREPROCESS, Stage.POSTPROCESS)


def default_max_workers(cores: int, memory: int) -> int:
    """Return the most workers that a stage gets on this machine if its `maxReplicas` is left out.

    Each of the two stages may take half of the cores. So on two cores neither grows, since infer, the gateway
    and Redis need those cores too.
    """
    return max(min(cores // 2, memory // MEMORY_PER_WORKER), 1)


class LocalAutoscaler:
    """The counterpart of the operator's `Autoscaler`, for all pools. The main thread of `serve` owns it.

    Whenever `is_due`, the caller reads a snapshot of each of the `scalable` pools, and passes them to
    `decide`. The result is in `replicas`.
    """

    def __init__(self, max_workers: int) -> None:
        self._max_workers = max_workers
        self._decisions: dict[str, dict[Stage, ScalingDecision]] = {}
        self._decided_at = -math.inf
        self._grew_at: dict[tuple[str, Stage], float] = {}

    @property
    def replicas(self) -> dict[tuple[str, Stage], int]:
        """The processes to run, by pool and stage. A pool that cannot scale is left out."""
        return {
            (pool, stage): decision.replicas
            for pool, decisions in self._decisions.items()
            for stage, decision in decisions.items()
        }

    def is_due(self, now: float) -> bool:
        is_pending = any(each.scale_up_pending for pool in self._decisions.values() for each in pool.values())
        return is_pending or now >= self._decided_at + INTERVAL_SECONDS

    def scalable(self, pools: Mapping[str, LocalPoolPlan]) -> dict[str, LocalPoolPlan]:
        """Return the pools whose bounds leave room for more workers."""
        return {
            name: pool
            for name, pool in pools.items()
            if any(_most(pool, stage, self._max_workers) > pool.fewest(stage) for stage in Stage)
        }

    def decide(
        self, plans: Mapping[str, LocalPoolPlan], snapshots: Mapping[str, PoolSnapshot], now: float
    ) -> None:
        """Scale these pools, and forget any other. A pool with no snapshot keeps its workers."""
        before = self.replicas
        grown = {
            (pool, stage)
            for (pool, stage), replicas in before.items()
            if pool in plans and replicas > plans[pool].fewest(stage)
        }
        self._grew_at = {key: at for key, at in self._grew_at.items() if now - at < MAX_STARTUP_SECONDS}
        decisions = {}
        for pool, plan in plans.items():
            current = {stage: before.get((pool, stage), plan.fewest(stage)) for stage in Stage}
            load = self._load(pool, snapshots[pool], current) if pool in snapshots else None
            bounded = self._bounded(plan, Counter(stage for other, stage in grown if other != pool))
            decisions[pool] = autoscaling.decide(bounded, current, load, self._decisions.get(pool, {}), now)
            for stage in _WORKERS:
                self._record(pool, stage, current[stage], decisions[pool][stage], now)
        self._decisions, self._decided_at = decisions, now

    def _bounded(self, plan: LocalPoolPlan, other_grown_pools: Counter[Stage]) -> PoolSpec:
        """Return the spec with this machine's bounds. The pools that have grown share the default equally."""
        stages = {}
        for stage in Stage:
            share = self._max_workers // (other_grown_pools[stage] + 1)
            bounds = {"min_replicas": plan.fewest(stage), "max_replicas": _most(plan, stage, share)}
            stages[stage.value] = plan.spec.stage(stage).model_copy(update=bounds)
        return plan.spec.model_copy(update=stages)

    def _load(self, pool: str, snapshot: PoolSnapshot, current: Mapping[Stage, int]) -> PoolLoad:
        """Sum up a pool's load, without the items that wait for their processor to load.

        More workers would only repeat that load, and take the cores from it.
        """
        reports, waiting = snapshot.reports, dict(snapshot.waiting)
        for stage in _WORKERS:
            loaded = {id: count for id, count in waiting[stage].items() if stage in loaded_in(id, reports)}
            waiting[stage] = Counter(loaded)
        ready = Counter(report.stage for report in reports if report.accepts_work)
        starting = {
            stage for stage in Stage if ready[stage] < current[stage] and (pool, stage) in self._grew_at
        }
        return autoscaling.load_of(snapshot._replace(waiting=waiting), in_use=set(), starting=starting)

    def _record(self, pool: str, stage: Stage, current: int, decision: ScalingDecision, now: float) -> None:
        if decision.replicas > current:
            self._grew_at[pool, stage] = now
        if decision.replicas != current:
            message = "%s: scaling %s from %d to %d, with %d items waiting on it"
            log.info(message, pool, stage, current, decision.replicas, decision.backlog)


def _most(plan: LocalPoolPlan, stage: Stage, default: int) -> int:
    """Return the most processes that a stage may run. `default` stands in for a missing `maxReplicas`."""
    bounds, fewest = plan.spec.stage(stage), plan.fewest(stage)
    if stage is Stage.INFER or plan.spec.autoscaling == "external":
        return fewest
    return bounds.max_replicas if "max_replicas" in bounds.model_fields_set else max(default, fewest)
