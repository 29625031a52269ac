"""Turns one pool's counts and pods into the replicas to ask for, tick after tick. No I/O lives here."""

from collections.abc import Mapping, Set

from batchyard.messages import PoolSnapshot, Stage
from batchyard.resources.specs import PoolSpec
from batchyard_operator.scaling import placement, replica_policy
from batchyard_operator.scaling.replica_policy import PoolLoad
from batchyard_operator.status.stage_pods import StagePods

HEAD_START_SECONDS = 1.0
"""The longest that a pool's first workers wait for an infer pod to be given a node, and so to follow it."""

Crews = Mapping[Stage, StagePods]


class Autoscaler:
    def __init__(self, *, shares_memory: bool) -> None:
        self._shares_memory = shares_memory
        self.scales: dict[Stage, replica_policy.ScalingDecision] = {}
        self._last_call: bytes | None = None
        self._homes = 0
        """How many nodes should have workers."""
        self._workers_due: float | None = None

    @property
    def is_in_a_hurry(self) -> bool:
        """A decision waits for a moment to pass."""
        return any(scale.is_unsure for scale in self.scales.values()) or self._workers_due is not None

    def weigh(self, survey: PoolSnapshot, crews: Crews, wanted: Set[Stage]) -> PoolLoad:
        """`wanted` are the stages that some model's update waits for."""
        was_called, self._last_call = (
            survey.last_activity not in (None, self._last_call),
            survey.last_activity,
        )
        is_in_use = was_called or any(each.waiting for each in survey.counts.values())
        reports = survey.reports
        is_loading = any(state.state == "loading" for each in reports for state in each.models.values())
        # Old pods that stand in for a rollout which has not worked would not come back once removed.
        standing_in = {stage for stage, crew in crews.items() if crew.ready and not crew.is_proved}
        return PoolLoad(
            waiting=survey.waiting,
            held={stage: count.claimed for stage, count in survey.counts.items()},
            held_up={s: {id for each in reports if each.stage is s for id in each.held_up} for s in Stage},
            wanted=set(Stage) if is_in_use else wanted,
            starting=standing_in | {stage for stage, crew in crews.items() if crew.is_starting},
            is_loading=is_loading,
        )

    def replicas(self, spec: PoolSpec, crews: Crews, load: PoolLoad | None, now: float) -> dict[Stage, int]:
        """What the load needs, and a worker of each kind for each node that has infer."""
        current, infer = {stage: crew.replicas for stage, crew in crews.items()}, crews[Stage.INFER]
        self.scales = replica_policy.decide(spec, current, load, self.scales, now)
        replicas = {stage: scale.replicas for stage, scale in self.scales.items()}
        # A node keeps its workers while its infer pod is being replaced.
        homes = max(len(placement.nodes(infer)), 0 if infer.is_steady else self._homes)
        self._homes = min(homes, replicas[Stage.INFER])
        for stage in placement.WORKERS:
            if replicas[stage] and load and self._shares_memory:
                replicas[stage] = max(replicas[stage], min(self._homes, spec.stage(stage).max_replicas))
        return replicas

    def workers_must_wait(self, crews: Crews, now: float, *, infer_is_coming: bool) -> bool:
        is_waking = infer_is_coming and not any(crew.replicas for crew in crews.values())
        if is_waking and self._workers_due is None:
            self._workers_due = now + HEAD_START_SECONDS
        is_placed = any(pod.node or pod.fault for pod in crews[Stage.INFER].pods)
        if self._workers_due is not None and (is_placed or now >= self._workers_due):
            self._workers_due = None
        return self._workers_due is not None

    def stand_down(self) -> None:
        """The replicas are not ours to decide for now."""
        self.scales, self._workers_due = {}, None
