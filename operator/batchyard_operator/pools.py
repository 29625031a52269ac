"""Keeps one pool's pods in step with its plan and its load."""

import time
from collections.abc import Set
from dataclasses import replace

from batchyard.broker.wire import Survey
from batchyard.messages import Stage
from batchyard.resources.specs import PoolSpec
from batchyard_operator import autoscaling, crews, manifests, placement, verdicts
from batchyard_operator.crews import Crew
from batchyard_operator.deployments import Deployments
from batchyard_operator.events import Events
from batchyard_operator.incidents import Incidents
from batchyard_operator.manifests import Mounts
from batchyard_operator.objects import Json, template_of
from batchyard_operator.plans import PoolPlan
from batchyard_operator.settings import OperatorSettings
from batchyard_operator.verdicts import Verdict, View

HEAD_START_SECONDS = 1.0
"""The longest that a pool's first workers wait for an infer pod to be given a node, and so to follow it."""


class Pool:
    """Each tick: `observe`, `arrange`, `deploy`."""

    def __init__(
        self, plan: PoolPlan, deployments: Deployments, events: Events, settings: OperatorSettings
    ) -> None:
        self.plan, self.deployments = plan, deployments
        self._events, self._settings = events, settings
        deployments.on_repair = lambda what: self._tell("Repaired", f"{what}, and was put back")
        self._mounts = Mounts()
        self._templates: dict[Stage, Json] = {}
        """Built again only when the plan or the mounts change."""
        self._survey: Survey | None = None
        self._crews = {stage: Crew(stage) for stage in Stage}
        self._sightings: dict[Stage, crews.Sightings] = {}
        self._scales: dict[Stage, autoscaling.Scale] = {}
        self._unrest: dict[Stage, placement.Unrest | None] = {}
        self._incidents = Incidents()
        self._homes = 0
        """How many nodes should have workers."""
        self._workers_due: float | None = None
        self._was_called = False
        self._proved = self.mounted
        self._last_faults: dict[str, Verdict | None] = {}
        """By template, as they were when the pool was last awake."""
        self._refusal: str | None = None
        self._problem: Verdict | None = verdicts.APPLYING

    @property
    def mounted(self) -> frozenset[str]:
        """Read from the Deployments, so that a new operator replaces no pod."""
        return frozenset().union(*(each.claims for each in self.deployments.live.values()))

    @property
    def proved(self) -> frozenset[str]:
        """The mounts that pods have started with. One that they cannot start with would jam every rollout."""
        return self.mounted & self._proved

    @property
    def is_in_a_hurry(self) -> bool:
        """A decision waits for a moment to pass."""
        return any(scale.is_unsure for scale in self._scales.values()) or self._workers_due is not None

    def declare(self, plan: PoolPlan, mounts: Mounts) -> None:
        if (plan.spec, mounts) != (self.plan.spec, self._mounts):
            self._templates.clear()
        self.plan, self._mounts = plan, mounts

    def observe(self, survey: Survey | None, now: float) -> None:
        """Takes the pods, the counts and the reports. There is no survey while Redis is away."""
        last_call = self._survey and self._survey.last_call
        self._was_called = survey is not None and survey.last_call not in (None, last_call)
        self._survey, live = survey, self.deployments.live
        if survey and survey.reports:
            self._proved = frozenset.intersection(*(each.claims for each in survey.reports))
        for stage in Stage:
            pods = self.deployments.pods(stage)
            seen = self._sightings[stage] = crews.sight(
                pods, self._sightings.get(stage, {}), now, time.time()
            )
            ages = [(pod, now - seen[pod.stamp.uid, pod.since]) for pod in pods]
            self._crews[stage] = Crew(stage, live.get(stage), ages)
        if all(crew.replicas for crew in self._crews.values()):
            self._last_faults = {
                crew.deployment.template: crew.fault
                for crew in self._crews.values()
                if crew.deployment and not crew.is_proved
            }
        for each in self._incidents.news(self._crews.values(), survey.reports, now) if survey else ():
            self._events.tell(self.plan.owner, each.reason, each.message, warning=True, about=each.id)

    def view(self) -> View:
        problem, live = self.plan.obstacle or self._problem, self.deployments.live
        if self._survey is None:
            return View(problem=problem)
        view = View.of(self._survey.reports, {stage: each.template for stage, each in live.items()})
        if any(not each.replicas for each in live.values()):
            unmended = (self._last_faults.get(each.template) for each in live.values())
            return replace(view, problem=problem or next(filter(None, unmended), None), is_asleep=True)
        # A Deployment that has been applied since has pods yet to come.
        known = [crew for stage, crew in self._crews.items() if crew.deployment == live.get(stage)]
        faults = {crew.stage: crew.fault for crew in known}
        return verdicts.with_faults(view, problem, faults, {crew.stage for crew in known if crew.is_proved})

    def deploy(self, wanted: Set[Stage], now: float) -> None:
        """`wanted` are the stages that some model's update waits for."""
        spec, load = self.plan.spec, self._load(wanted)
        if spec is None:
            self._scales, self._workers_due = {}, None
            is_busy = load and (any(load.held.values()) or any(load.waiting.values()))
            for stage in Stage if is_busy else load.wanted if load else ():
                self.deployments.wake(stage)
            return
        replicas = self._replicas(spec, load, now)
        self._problem = verdicts.APPLYING  # which stands if the API server does not answer
        stages = [Stage.INFER, *(() if self._workers_must_wait(replicas, now) else placement.WORKERS)]
        refusals = [self._ensure(spec, stage, replicas[stage], now) for stage in stages]
        self._refusal = next(filter(None, refusals), None)
        self._problem = verdicts.stalled("DeploymentRefused", self._refusal) if self._refusal else None

    def arrange(self, now: float) -> None:
        """Keeps drains from taking all the infer pods at once, and draws workers to them."""
        infer = self._crews[Stage.INFER]
        if infer.replicas > 1 and not self._mounts.one_node:  # else no replacement starts until all have gone
            budget = manifests.budget(self.plan.owner, 1 + infer.lacking, self._settings)
            self.deployments.keep_budget(budget, now)
        else:
            self.deployments.drop_budget()
        if not self._settings.shm_claim:
            return
        for pod, metadata in placement.marks(self._crews).items():
            self.deployments.mark(pod, metadata)
        for stage in placement.WORKERS:
            stray, self._unrest[stage] = placement.move(
                infer, self._crews[stage], self._unrest.get(stage), now
            )
            if stray:
                self.deployments.evict(stray)
                self._tell("Moving", f"replacing {stray.name}, so that each infer pod has workers beside it")

    def _load(self, wanted: Set[Stage]) -> autoscaling.Load | None:
        if (survey := self._survey) is None:
            return None
        reports = survey.reports
        is_loading = any(state.state == "loading" for each in reports for state in each.models.values())
        # Old pods that stand in for a rollout which has not worked would not come back from zero.
        standing_in = any(crew.ready and not crew.is_proved for crew in self._crews.values())
        return autoscaling.Load(
            waiting=survey.waiting,
            held={stage: count.held for stage, count in survey.counts.items()},
            held_up={s: {id for each in reports if each.stage is s for id in each.held_up} for s in Stage},
            wanted=set(Stage) if self._was_called else wanted,
            is_unsettled=is_loading or standing_in,
            starting={stage for stage, crew in self._crews.items() if crew.is_starting},
        )

    def _replicas(self, spec: PoolSpec, load: autoscaling.Load | None, now: float) -> dict[Stage, int | None]:
        if spec.autoscaling == "external":
            self._scales = {}
            return dict.fromkeys(Stage)
        current = {stage: crew.replicas for stage, crew in self._crews.items()}
        self._scales = autoscaling.decide(spec, current, load, self._scales, now)
        replicas = {stage: scale.replicas for stage, scale in self._scales.items()}
        infer = self._crews[Stage.INFER]
        # A node keeps its workers while its infer pod is being replaced.
        homes = max(len(placement.nodes(infer)), 0 if infer.is_steady else self._homes)
        self._homes = min(homes, replicas[Stage.INFER])
        for stage in placement.WORKERS if self._settings.shm_claim and load else ():
            if replicas[stage]:
                replicas[stage] = max(replicas[stage], min(self._homes, getattr(spec, stage).max_replicas))
        return dict(replicas)

    def _workers_must_wait(self, replicas: dict[Stage, int | None], now: float) -> bool:
        is_from_nothing = not any(crew.replicas for crew in self._crews.values())
        if is_from_nothing and replicas[Stage.INFER] and self._workers_due is None and not self._refusal:
            self._workers_due = now + HEAD_START_SECONDS
        is_placed = any(pod.node or pod.fault for pod in self._crews[Stage.INFER].pods)
        if self._workers_due is not None and (is_placed or now >= self._workers_due):
            self._workers_due = None
        return self._workers_due is not None

    def _ensure(self, spec: PoolSpec, stage: Stage, replicas: int | None, now: float) -> str | None:
        owner, crew = self.plan.owner, self._crews[stage]
        if stage not in self._templates:
            self._templates[stage] = manifests.template(owner.name, spec, self._mounts, stage, self._settings)
        template, unavailable = self._templates[stage], 0
        if (
            stage is Stage.INFER and spec.infer.has_gpu
        ):  # a surge pod would wait for ever for an old one's GPU
            target = crew.replicas if replicas is None else replicas
            unavailable = max(target - crew.fewest_ready(template_of(template["spec"])), 1)
        manifest = manifests.deployment(owner, stage, template, replicas, unavailable, self._settings)
        refusal = self.deployments.ensure(manifest, now)
        if refusal and replicas:
            self.deployments.wake(stage)
        elif not refusal and crew.deployment and replicas not in (None, crew.replicas):
            backlog = self._scales[stage].backlog
            self._tell(
                "Scaled", f"{stage} from {crew.replicas} to {replicas}, with {backlog} items waiting on it"
            )
        return refusal

    def _tell(self, reason: str, message: str) -> None:
        self._events.tell(self.plan.owner, reason, message)
