"""Turns one pool's counts and pods into the replicas to ask for, pass after pass."""

from collections.abc import Mapping, Set

from batchyard.messages import PoolSnapshot, Stage
from batchyard.registry import autoscaling
from batchyard.registry.autoscaling import PoolLoad, ScalingDecision
from batchyard.resources.specs import PoolSpec
from batchyard_operator.scaling import placement
from batchyard_operator.status.stage_pods import StagePods

HEAD_START_SECONDS = 1.0
"""The longest that a waking pool's workers wait for the infer pod to get a node, so that they can join it."""

PodsByStage = Mapping[Stage, StagePods]


class Autoscaler:
    """Holds the scaling history of one pool. The loop thread owns it.

    `registry.autoscaling` decides from the backlog. This class adds two rules about nodes: each node with an
    infer pod gets a worker of each kind, and infer starts first when the pool wakes from zero.
    """

    def __init__(self, *, shares_memory: bool) -> None:
        self._shares_memory = shares_memory
        self.decisions: dict[Stage, ScalingDecision] = {}
        self._last_activity: bytes | None = None
        self._infer_node_count = 0
        self._workers_wait_until: float | None = None

    @property
    def has_pending_decision(self) -> bool:
        """Whether a decision is waiting only for a short delay to pass, so the loop should run again soon."""
        scale_up_pending = any(each.scale_up_pending for each in self.decisions.values())
        return scale_up_pending or self._workers_wait_until is not None

    def measure_load(self, snapshot: PoolSnapshot, stages: PodsByStage, needed: Set[Stage]) -> PoolLoad:
        """Sum up the pool's load. `needed` are the stages that a pending update needs."""
        # The activity marker reveals a request that came and went between two passes.
        was_active = snapshot.last_activity not in (None, self._last_activity)
        self._last_activity = snapshot.last_activity
        is_in_use = was_active or any(counts.waiting for counts in snapshot.counts.values())
        # Old pods that cover for a broken template are kept, because they could not be started again.
        covering = {
            stage for stage, pods in stages.items() if pods.ready_count and not pods.latest_template_works
        }
        return autoscaling.load_of(
            snapshot,
            in_use=set(Stage) if is_in_use else needed,
            starting=covering | {stage for stage, pods in stages.items() if pods.is_starting},
        )

    def desired_replicas(
        self, spec: PoolSpec, stages: PodsByStage, load: PoolLoad | None, now: float
    ) -> dict[Stage, int]:
        """Return what the load needs, and at least one worker of each kind for each node that has infer."""
        current, infer = {stage: pods.replicas for stage, pods in stages.items()}, stages[Stage.INFER]
        self.decisions = autoscaling.decide(spec, current, load, self.decisions, now)
        replicas = {stage: decision.replicas for stage, decision in self.decisions.items()}
        # A node keeps its workers while its infer pod is being replaced.
        nodes = max(len(placement.pods_per_node(infer)), 0 if infer.is_steady else self._infer_node_count)
        self._infer_node_count = min(nodes, replicas[Stage.INFER])
        for stage in placement.WORKERS:
            if replicas[stage] and load and self._shares_memory:
                one_per_node = min(self._infer_node_count, spec.stage(stage).max_replicas)
                replicas[stage] = max(replicas[stage], one_per_node)
        return replicas

    def workers_must_wait(self, stages: PodsByStage, now: float, *, infer_is_coming: bool) -> bool:
        """Return whether the pool is waking from zero, and its infer pod should be given a node first."""
        is_waking = infer_is_coming and not any(pods.replicas for pods in stages.values())
        if is_waking and self._workers_wait_until is None:
            self._workers_wait_until = now + HEAD_START_SECONDS
        scheduler_has_answered = any(pod.node or pod.failure for pod in stages[Stage.INFER].active)
        if self._workers_wait_until is not None and (
            scheduler_has_answered or now >= self._workers_wait_until
        ):
            self._workers_wait_until = None
        return self._workers_wait_until is not None

    def reset(self) -> None:
        """Forget the decisions, because the pool is scaled externally or has no usable spec."""
        self.decisions, self._workers_wait_until = {}, None
