"""Keeps one pool's Deployments in line with its plan and its load."""

import math
import time
from collections.abc import Set

from batchyard.messages import PoolSnapshot, Stage
from batchyard.registry.autoscaling import PoolLoad
from batchyard.resources.specs import PoolSpec
from batchyard_operator.controllers.applier import DeploymentApplier
from batchyard_operator.kube.cache import ObjectCache
from batchyard_operator.kube.client import KubeClient
from batchyard_operator.kube.events import EventRecorder
from batchyard_operator.kube.objects import Json, template_hash_of
from batchyard_operator.kube.pod_events import PodEventReader
from batchyard_operator.manifests import builders
from batchyard_operator.manifests.builders import PvcMounts
from batchyard_operator.metrics import PoolScalingMetrics
from batchyard_operator.planning.planner import PoolPlan, plan_mounts
from batchyard_operator.scaling import placement
from batchyard_operator.scaling.autoscaler import Autoscaler
from batchyard_operator.settings import OperatorSettings
from batchyard_operator.status.conditions import APPLYING, Condition, stalled
from batchyard_operator.status.incidents import IncidentDetector
from batchyard_operator.status.observer import PoolObserver, PoolState

_INFER_FIRST = (Stage.INFER, *placement.WORKERS)
RECOVERY_SECONDS = 15
"""How long pods may take to be ready again after an outage of Redis."""


class PoolController:
    """Runs one pool, shared or dedicated.

    Each pass calls `observe`, `reconcile_placement` and `reconcile_deployments`, in that order. The decisions
    come from `scaling` and `manifests`, and the `DeploymentApplier` makes the writes. A pool whose spec is
    invalid or refused keeps its old pods, and a request still wakes it from zero.
    """

    def __init__(
        self,
        kube: KubeClient,
        cache: ObjectCache,
        events: EventRecorder,
        settings: OperatorSettings,
        plan: PoolPlan,
    ) -> None:
        self.plan = plan
        self._cache, self._events, self._settings = cache, events, settings
        self._applier = DeploymentApplier(plan.owner.name, kube, cache, self._record_repair)
        self._autoscaler = Autoscaler(shares_memory=bool(settings.shm_claim))
        self._observer, self._incidents = PoolObserver(self._applier.mounted_pvcs), IncidentDetector()
        self._metrics = PoolScalingMetrics(plan.owner.name)
        self._pod_events = PodEventReader(kube)
        self._mounts = PvcMounts()
        self._templates: dict[Stage, Json] = {}
        """The pod templates, which are built again only when the spec or the mounts change."""
        self._snapshot: PoolSnapshot | None = None
        self._redis_failed_at = -math.inf
        self._is_adopted = bool(self._applier.deployments)
        """Whether an earlier operator ran this pool, and this one has yet to observe it."""
        self._move_backoffs: dict[Stage, placement.MoveBackoff | None] = {}
        self._apply_problem: Condition | None = APPLYING
        """Why the Deployments may not match the spec, or None after a successful apply."""

    @property
    def has_pending_decision(self) -> bool:
        return self._autoscaler.has_pending_decision

    def set_plan(self, plan: PoolPlan, used_pvcs: frozenset[str]) -> None:
        """Take a new plan. `used_pvcs` are the PVCs that hold the sources of the pool's models."""
        mounted, working = self._applier.mounted_pvcs, self._observer.working_pvcs
        own_pvcs = plan.spec.pvcs if plan.spec else frozenset()
        mounts = plan_mounts(used_pvcs, mounted, working, own_pvcs, self._cache.pvcs)
        if (plan.spec, mounts) != (self.plan.spec, self._mounts):
            self._templates.clear()
        if plan.spec and plan.spec != self.plan.spec:
            self._apply_problem = APPLYING
        self.plan, self._mounts = plan, mounts

    def observe(self, snapshot: PoolSnapshot | None, redis_error: str, now: float) -> None:
        """Take in the cached pods and the snapshot from Redis. If there is none, `redis_error` says why."""
        self._snapshot, observer, deployments = snapshot, self._observer, self._applier.deployments
        for stage in Stage:
            pods = self._pod_events.explain(self._applier.pods(stage), now, time.time())
            observer.observe_pods(stage, deployments.get(stage), pods, now, time.time())
        observer.observe_reports(snapshot.reports if snapshot else (), None if snapshot else redis_error)
        if snapshot:
            observer.observe_breakers(snapshot.breakers)
            for each in self._incidents.find_new(observer.stages.values(), snapshot.reports, now):
                self._events.record(self.plan.owner, each.reason, each.message, warning=True, key=each.id)
        if not snapshot or self._is_adopted:  # An outage may have ended just before this operator began.
            self._redis_failed_at, self._is_adopted = now, False

    def state(self) -> PoolState:
        return self._observer.state(self._applier.deployments, self.plan.obstacle or self._apply_problem)

    def reconcile_placement(self, now: float) -> None:
        """Maintain the infer pods' disruption budget, and keep workers on the same nodes as those pods.

        This comes before any scaling, so that new workers find the labels that attract them, and a scale-down
        removes the stranded workers first.
        """
        stages = self._observer.stages
        infer = stages[Stage.INFER]
        # With a single-node PVC no replacement can start until every pod has gone, so a budget would block
        # a drain for ever.
        if infer.replicas > 1 and not self._mounts.single_node:
            pdb = builders.disruption_budget(self.plan.owner, 1 + infer.missing_count, self._settings)
            self._applier.ensure_pdb(pdb, now)
        else:
            self._applier.delete_pdb()
        if not self._settings.shm_claim:
            return
        for pod, metadata in placement.metadata_patches(stages).items():
            self._applier.patch_pod(pod, metadata)
        for stage in placement.WORKERS:
            misplaced, self._move_backoffs[stage] = placement.choose_move(
                infer, stages[stage], self._move_backoffs.get(stage), now
            )
            if misplaced:
                self._applier.evict(misplaced)
                message = f"replacing {misplaced.name}, so that each infer pod has workers beside it"
                self._record_event("Moving", message)

    def reconcile_deployments(self, needed: Set[Stage], now: float) -> None:
        """Scale and apply the three Deployments. `needed` are the stages that a pending update needs."""
        spec, stages = self.plan.spec, self._observer.stages
        if spec and self._infer_awaits_packages(spec):
            needed = {*needed, Stage.PREPROCESS}
        load = self._autoscaler.measure_load(self._snapshot, stages, needed) if self._snapshot else None
        if spec and spec.autoscaling == "builtin":
            self._scale_and_apply(spec, load, now)
            return
        self._autoscaler.reset()
        self._metrics.set_decision({}, {})
        if spec:  # Someone else sets the replicas.
            self._apply(spec, dict.fromkeys(_INFER_FIRST), now)
        elif load:  # There is no spec to apply, but the existing Deployments can still be woken.
            for stage in load.in_use:
                self._wake(stage)

    def delete_objects(self) -> None:
        self._applier.delete_all()

    def remove_metrics(self) -> None:
        self._metrics.remove()

    def _scale_and_apply(self, spec: PoolSpec, load: PoolLoad | None, now: float) -> None:
        stages, autoscaler = self._observer.stages, self._autoscaler
        replicas = autoscaler.desired_replicas(spec, stages, load, now)
        backlogs = {stage: each.backlog for stage, each in autoscaler.decisions.items()} if load else {}
        self._metrics.set_decision(replicas, backlogs)
        was_refused = self._apply_problem and self._apply_problem.is_stalled
        infer_is_coming = bool(replicas[Stage.INFER]) and not was_refused
        must_wait = autoscaler.workers_must_wait(stages, now, infer_is_coming=infer_is_coming)
        to_apply = (Stage.INFER,) if must_wait else _INFER_FIRST
        self._apply(spec, {stage: replicas[stage] for stage in to_apply}, now)

    def _apply(self, spec: PoolSpec, replicas: dict[Stage, int | None], now: float) -> None:
        """Apply these stages' Deployments. A stage's replicas are None if someone else scales it."""
        self._apply_problem = APPLYING  # This value stays if the next line raises.
        held = Stage.INFER if self._infer_awaits_redis(spec, now) else None
        refusals = [
            self._apply_stage(spec, stage, count, now) for stage, count in replicas.items() if stage != held
        ]
        if refusal := next(filter(None, refusals), None):
            self._apply_problem = stalled("DeploymentRefused", refusal)
        elif not held:
            self._apply_problem = None

    def _apply_stage(self, spec: PoolSpec, stage: Stage, replicas: int | None, now: float) -> str | None:
        """Apply one Deployment, and return the API server's message if it refuses."""
        pods = self._observer.stages[stage]
        refusal = self._applier.ensure(self._build_deployment(spec, stage, replicas), now)
        if refusal and replicas:
            self._wake(stage)
        elif not refusal and pods.deployment and replicas is not None and replicas != pods.replicas:
            self._metrics.count_scaling(stage, pods.replicas, replicas)
            why = f"with {self._autoscaler.decisions[stage].backlog} items waiting on it"
            self._record_event("Scaled", f"{stage} from {pods.replicas} to {replicas}, {why}")
        return refusal

    def _wake(self, stage: Stage) -> None:
        if self._applier.wake(stage):
            self._metrics.count_scaling(stage, 0, 1)

    def _template(self, spec: PoolSpec, stage: Stage) -> Json:
        if stage not in self._templates:
            pool = self.plan.owner.name
            self._templates[stage] = builders.pod_template(pool, spec, self._mounts, stage, self._settings)
        return self._templates[stage]

    def _infer_awaits_redis(self, spec: PoolSpec, now: float) -> bool:
        """Return whether to leave infer's Deployment as it is, because Redis may be why pods are not ready.

        A rolling update on GPUs protects only the pods that are ready, so it would stop all of these at once.
        """
        infer = self._observer.stages[Stage.INFER]
        is_recent = now - self._redis_failed_at < RECOVERY_SECONDS
        return spec.infer.has_gpu and is_recent and infer.ready_count < len(infer.active)

    def _infer_awaits_packages(self, spec: PoolSpec) -> bool:
        """Return whether infer's rolling update must wait until a new worker has installed the packages.

        An infer pod with a GPU stops before its replacement starts, so a bad requirement would be an outage.
        """
        if not spec.packages or not spec.infer.has_gpu:
            return False
        infer, worker = self._observer.stages[Stage.INFER], self._observer.stages[Stage.PREPROCESS]
        infer_hash, worker_hash = (
            template_hash_of(self._template(spec, each.stage)["spec"]) for each in (infer, worker)
        )
        has_begun = any(pod.template_hash == infer_hash for pod in infer.active)
        worker_will_run = spec.autoscaling == "builtin" or worker.replicas > 0
        return (
            bool(infer.ready_count)
            and not has_begun
            and worker_will_run
            and not worker.template_works(worker_hash)
        )

    def _build_deployment(self, spec: PoolSpec, stage: Stage, replicas: int | None) -> Json:
        owner, pods, settings = self.plan.owner, self._observer.stages[stage], self._settings
        template, max_unavailable = self._template(spec, stage), 0
        # A surge pod might wait for a GPU for ever, so an old pod has to go first.
        if stage is Stage.INFER and spec.infer.has_gpu:
            target = pods.replicas if replicas is None else replicas
            max_unavailable = max(target - pods.min_available(template_hash_of(template["spec"])), 1)
        deployment = builders.deployment(owner, stage, template, replicas, max_unavailable, settings)
        deployment["spec"]["paused"] = stage is Stage.INFER and self._infer_awaits_packages(spec)
        return deployment

    def _record_repair(self, what: str) -> None:
        self._record_event("Repaired", f"{what}, and was put back")

    def _record_event(self, reason: str, message: str) -> None:
        self._events.record(self.plan.owner, reason, message)
