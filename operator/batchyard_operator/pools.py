"""Keeps one pool's pods in step with its plan and its load."""

import time
from collections.abc import Set

from batchyard.messages import Stage, Survey
from batchyard.resources.specs import PoolSpec
from batchyard_operator import manifests, placement, verdicts
from batchyard_operator.deployments import Deployments
from batchyard_operator.events import Events
from batchyard_operator.incidents import Incidents
from batchyard_operator.lookout import Lookout
from batchyard_operator.manifests import Mounts
from batchyard_operator.objects import Json, template_of
from batchyard_operator.plans import PoolPlan
from batchyard_operator.settings import OperatorSettings
from batchyard_operator.sizing import Sizer
from batchyard_operator.verdicts import Verdict, View


class Pool:
    """Each tick: `observe`, `arrange`, `deploy`."""

    def __init__(
        self, plan: PoolPlan, deployments: Deployments, events: Events, settings: OperatorSettings
    ) -> None:
        self.plan, self.deployments = plan, deployments
        self._events, self._settings = events, settings
        deployments.on_repair = lambda what: self._tell("Repaired", f"{what}, and was put back")
        self.sizer = Sizer(shares_memory=bool(settings.shm_claim))
        self._lookout, self._incidents = Lookout(self.mounted), Incidents()
        self._mounts = Mounts()
        self._templates: dict[Stage, Json] = {}
        """Built again only when the plan or the mounts change."""
        self._survey: Survey | None = None
        self._unrest: dict[Stage, placement.Unrest | None] = {}
        self._problem: Verdict | None = verdicts.APPLYING

    @property
    def mounted(self) -> frozenset[str]:
        """Read from the Deployments, so that a new operator replaces no pod."""
        return frozenset().union(*(each.claims for each in self.deployments.live.values()))

    @property
    def proved(self) -> frozenset[str]:
        """The mounts that pods have started with. One that they cannot start with would jam every rollout."""
        return self.mounted & self._lookout.proved_mounts

    def declare(self, plan: PoolPlan, mounts: Mounts) -> None:
        if (plan.spec, mounts) != (self.plan.spec, self._mounts):
            self._templates.clear()
        self.plan, self._mounts = plan, mounts

    def observe(self, survey: Survey | None, now: float) -> None:
        """Takes the pods, the counts and the reports. There is no survey while Redis is away."""
        self._survey, lookout, live = survey, self._lookout, self.deployments.live
        for stage in Stage:
            lookout.see_pods(stage, live.get(stage), self.deployments.pods(stage), now, time.time())
        lookout.see_reports(survey.reports if survey else None)
        for each in self._incidents.news(lookout.crews.values(), survey.reports, now) if survey else ():
            self._events.tell(self.plan.owner, each.reason, each.message, warning=True, about=each.id)

    def view(self) -> View:
        return self._lookout.view(self.deployments.live, self.plan.obstacle or self._problem)

    def arrange(self, now: float) -> None:
        """Keeps drains from taking all the infer pods at once, and draws workers to them."""
        crews = self._lookout.crews
        infer = crews[Stage.INFER]
        if infer.replicas > 1 and not self._mounts.one_node:  # else no replacement starts until all have gone
            budget = manifests.budget(self.plan.owner, 1 + infer.lacking, self._settings)
            self.deployments.keep_budget(budget, now)
        else:
            self.deployments.drop_budget()
        if not self._settings.shm_claim:
            return
        for pod, metadata in placement.marks(crews).items():
            self.deployments.mark(pod, metadata)
        for stage in placement.WORKERS:
            stray, self._unrest[stage] = placement.move(infer, crews[stage], self._unrest.get(stage), now)
            if stray:
                self.deployments.evict(stray)
                self._tell("Moving", f"replacing {stray.name}, so that each infer pod has workers beside it")

    def deploy(self, wanted: Set[Stage], now: float) -> None:
        """`wanted` are the stages that some model's update waits for."""
        spec, crews, sizer = self.plan.spec, self._lookout.crews, self.sizer
        load = sizer.weigh(self._survey, crews, wanted) if self._survey else None
        if spec is None:
            sizer.stand_down()
            for stage in load.wanted if load else ():
                self.deployments.wake(stage)
        elif spec.autoscaling == "external":
            sizer.stand_down()
            self._apply(spec, dict.fromkeys((Stage.INFER, *placement.WORKERS)), now)
        else:
            replicas = sizer.replicas(spec, crews, load, now)
            is_coming = bool(replicas[Stage.INFER]) and not (self._problem and self._problem.is_bad)
            workers = (
                () if sizer.workers_must_wait(crews, now, infer_is_coming=is_coming) else placement.WORKERS
            )
            self._apply(spec, {stage: replicas[stage] for stage in (Stage.INFER, *workers)}, now)

    def _apply(self, spec: PoolSpec, replicas: dict[Stage, int | None], now: float) -> None:
        self._problem = verdicts.APPLYING  # which stands if the API server does not answer
        refusals = [self._ensure(spec, stage, count, now) for stage, count in replicas.items()]
        refusal = next(filter(None, refusals), None)
        self._problem = verdicts.stalled("DeploymentRefused", refusal) if refusal else None

    def _ensure(self, spec: PoolSpec, stage: Stage, replicas: int | None, now: float) -> str | None:
        crew = self._lookout.crews[stage]
        refusal = self.deployments.ensure(self._manifest(spec, stage, replicas), now)
        if refusal and replicas:
            self.deployments.wake(stage)
        elif not refusal and crew.deployment and replicas not in (None, crew.replicas):
            why = f"with {self.sizer.scales[stage].backlog} items waiting on it"
            self._tell("Scaled", f"{stage} from {crew.replicas} to {replicas}, {why}")
        return refusal

    def _manifest(self, spec: PoolSpec, stage: Stage, replicas: int | None) -> Json:
        owner, crew = self.plan.owner, self._lookout.crews[stage]
        if stage not in self._templates:
            self._templates[stage] = manifests.template(owner.name, spec, self._mounts, stage, self._settings)
        template, unavailable = self._templates[stage], 0
        if stage is Stage.INFER and spec.infer.has_gpu:  # a surge pod would wait for ever for the GPU
            target = crew.replicas if replicas is None else replicas
            unavailable = max(target - crew.fewest_ready(template_of(template["spec"])), 1)
        return manifests.deployment(owner, stage, template, replicas, unavailable, self._settings)

    def _tell(self, reason: str, message: str) -> None:
        self._events.tell(self.plan.owner, reason, message)
