"""Keeps one pool's pods in step with its plan and its load."""

import time
from collections.abc import Set

from batchyard.messages import PoolSnapshot, Stage
from batchyard.resources.specs import PoolSpec
from batchyard_operator.controllers.applier import DeploymentApplier
from batchyard_operator.kube.cache import ObjectCache
from batchyard_operator.kube.client import KubeClient
from batchyard_operator.kube.events import EventRecorder
from batchyard_operator.kube.objects import Json, template_of
from batchyard_operator.manifests import builders
from batchyard_operator.manifests.builders import PvcMounts
from batchyard_operator.metrics import PoolScalingMetrics
from batchyard_operator.planning import planner
from batchyard_operator.planning.planner import PoolPlan
from batchyard_operator.scaling import placement
from batchyard_operator.scaling.autoscaler import Autoscaler
from batchyard_operator.scaling.replica_policy import PoolLoad
from batchyard_operator.settings import OperatorSettings
from batchyard_operator.status import rules
from batchyard_operator.status.incidents import IncidentDetector
from batchyard_operator.status.observer import PoolObserver
from batchyard_operator.status.rules import Condition, PoolState

_INFER_FIRST = (Stage.INFER, *placement.WORKERS)


class PoolController:
    """Each pass: `observe`, `arrange`, `deploy`."""

    def __init__(
        self,
        cluster: KubeClient,
        namespace: ObjectCache,
        events: EventRecorder,
        settings: OperatorSettings,
        plan: PoolPlan,
    ) -> None:
        self.plan = plan
        self._namespace, self._events, self._settings = namespace, events, settings
        self._deployments = DeploymentApplier(plan.owner.name, cluster, namespace, self._tell_of_repair)
        self._sizer = Autoscaler(shares_memory=bool(settings.shm_claim))
        self._lookout, self._incidents = PoolObserver(self._deployments.claims), IncidentDetector()
        self._series = PoolScalingMetrics(plan.owner.name)
        self._mounts = PvcMounts()
        self._templates: dict[Stage, Json] = {}
        """Built again only when the plan or the mounts change."""
        self._survey: PoolSnapshot | None = None
        self._unrest: dict[Stage, placement.MoveBackoff | None] = {}
        self._problem: Condition | None = rules.APPLYING

    @property
    def is_in_a_hurry(self) -> bool:
        return self._sizer.is_in_a_hurry

    def declare(self, plan: PoolPlan, used: frozenset[str]) -> None:
        """`used` are the claims that its models' sources lie on."""
        mounted, proved = self._deployments.claims, self._lookout.proved_mounts
        downloads = plan.spec.downloads.claim_name if plan.spec else ""
        mounts = planner.mounts(used, mounted, proved, downloads, self._namespace.claims)
        if (plan.spec, mounts) != (self.plan.spec, self._mounts):
            self._templates.clear()
        self.plan, self._mounts = plan, mounts

    def observe(self, survey: PoolSnapshot | None, now: float) -> None:
        """Takes the pods, the counts and the reports. There is no survey while Redis is away."""
        self._survey, lookout, live = survey, self._lookout, self._deployments.live
        for stage in Stage:
            lookout.see_pods(stage, live.get(stage), self._deployments.pods(stage), now, time.time())
        lookout.see_reports(survey.reports if survey else None)
        incidents = self._incidents.news(lookout.crews.values(), survey.reports, now) if survey else []
        for each in incidents:
            self._events.tell(self.plan.owner, each.reason, each.message, warning=True, about=each.id)

    def view(self) -> PoolState:
        return self._lookout.view(self._deployments.live, self.plan.obstacle or self._problem)

    def arrange(self, now: float) -> None:
        """Keeps drains from taking all the infer pods at once, and draws workers to them.

        It comes before `deploy`, so that new workers find their marks, and a scale-down takes the stranded.
        """
        crews = self._lookout.crews
        infer = crews[Stage.INFER]
        if infer.replicas > 1 and not self._mounts.one_node:  # else no replacement starts until all have gone
            budget = builders.budget(self.plan.owner, 1 + infer.lacking, self._settings)
            self._deployments.keep_budget(budget, now)
        else:
            self._deployments.drop_budget()
        if not self._settings.shm_claim:
            return
        for pod, metadata in placement.marks(crews).items():
            self._deployments.mark(pod, metadata)
        for stage in placement.WORKERS:
            stray, self._unrest[stage] = placement.move(infer, crews[stage], self._unrest.get(stage), now)
            if stray:
                self._deployments.evict(stray)
                self._tell("Moving", f"replacing {stray.name}, so that each infer pod has workers beside it")

    def deploy(self, wanted: Set[Stage], now: float) -> None:
        """`wanted` are the stages that some model's update waits for."""
        spec, crews = self.plan.spec, self._lookout.crews
        load = self._sizer.weigh(self._survey, crews, wanted) if self._survey else None
        if spec and spec.autoscaling == "builtin":
            self._scale(spec, load, now)
            return
        self._sizer.stand_down()
        self._series.show_decision({}, {})
        if spec:
            self._apply(spec, dict.fromkeys(_INFER_FIRST), now)
        elif load:
            for stage in load.wanted:
                self._wake(stage)

    def remove(self) -> None:
        self._deployments.remove()

    def forget(self) -> None:
        """Call when no plan has it any more."""
        self._series.remove()

    def _scale(self, spec: PoolSpec, load: PoolLoad | None, now: float) -> None:
        crews = self._lookout.crews
        replicas = self._sizer.replicas(spec, crews, load, now)
        backlogs = {stage: scale.backlog for stage, scale in self._sizer.scales.items()} if load else {}
        self._series.show_decision(replicas, backlogs)
        is_coming = bool(replicas[Stage.INFER]) and not (self._problem and self._problem.is_bad)
        must_wait = self._sizer.workers_must_wait(crews, now, infer_is_coming=is_coming)
        stages = (Stage.INFER,) if must_wait else _INFER_FIRST
        self._apply(spec, {stage: replicas[stage] for stage in stages}, now)

    def _apply(self, spec: PoolSpec, replicas: dict[Stage, int | None], now: float) -> None:
        """`replicas` is None for a stage that someone else scales."""
        self._problem = rules.APPLYING  # which stands if the API server does not answer
        refusals = [self._ensure(spec, stage, count, now) for stage, count in replicas.items()]
        refusal = next(filter(None, refusals), None)
        self._problem = rules.stalled("DeploymentRefused", refusal) if refusal else None

    def _ensure(self, spec: PoolSpec, stage: Stage, replicas: int | None, now: float) -> str | None:
        crew = self._lookout.crews[stage]
        refusal = self._deployments.ensure(self._manifest(spec, stage, replicas), now)
        if refusal and replicas:
            self._wake(stage)
        elif not refusal and crew.deployment and replicas is not None and replicas != crew.replicas:
            self._series.count_scaling(stage, crew.replicas, replicas)
            why = f"with {self._sizer.scales[stage].backlog} items waiting on it"
            self._tell("Scaled", f"{stage} from {crew.replicas} to {replicas}, {why}")
        return refusal

    def _wake(self, stage: Stage) -> None:
        if self._deployments.wake(stage):
            self._series.count_scaling(stage, 0, 1)

    def _manifest(self, spec: PoolSpec, stage: Stage, replicas: int | None) -> Json:
        owner, crew = self.plan.owner, self._lookout.crews[stage]
        if stage not in self._templates:
            self._templates[stage] = builders.template(owner.name, spec, self._mounts, stage, self._settings)
        template, unavailable = self._templates[stage], 0
        if stage is Stage.INFER and spec.infer.has_gpu:  # a surge pod would wait for ever for the GPU
            target = crew.replicas if replicas is None else replicas
            unavailable = max(target - crew.fewest_ready(template_of(template["spec"])), 1)
        return builders.deployment(owner, stage, template, replicas, unavailable, self._settings)

    def _tell_of_repair(self, what: str) -> None:
        self._tell("Repaired", f"{what}, and was put back")

    def _tell(self, reason: str, message: str) -> None:
        self._events.tell(self.plan.owner, reason, message)
