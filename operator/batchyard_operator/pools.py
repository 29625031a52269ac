"""Keeps one pool's Deployments in step with its plan and its load."""

from dataclasses import replace

from batchyard.broker.wire import Survey
from batchyard.messages import Stage
from batchyard.resources.specs import PoolSpec
from batchyard_operator import autoscaling, manifests, verdicts
from batchyard_operator.deployments import Deployments
from batchyard_operator.objects import Json
from batchyard_operator.plans import PoolPlan
from batchyard_operator.settings import OperatorSettings
from batchyard_operator.verdicts import Verdict, View


class Pool:
    def __init__(self, plan: PoolPlan, deployments: Deployments, settings: OperatorSettings) -> None:
        self.plan, self.deployments = plan, deployments
        self._settings = settings
        self._mounts: frozenset[str] = frozenset()
        self._manifests: dict[Stage, Json] = {}
        """Built again only when the plan, the mounts or the replicas change."""
        self._scales: dict[Stage, autoscaling.Decision] = {}
        self._survey: Survey | None = None
        self._problem: Verdict | None = verdicts.APPLYING

    @property
    def mounted(self) -> frozenset[str]:
        """Read from the Deployments, so that a new operator replaces no pod."""
        return frozenset().union(*(each.claims for each in self.deployments.live.values()))

    @property
    def proved(self) -> frozenset[str]:
        """The mounts that pods have started with. One that they cannot start with would jam every rollout."""
        view = self.view()
        return self.mounted & view.mounted if view.reports else self.mounted

    def declare(self, plan: PoolPlan, mounts: frozenset[str]) -> None:
        if (plan.owner.stamp, plan.spec, mounts) != (self.plan.owner.stamp, self.plan.spec, self._mounts):
            self._manifests.clear()
        self.plan, self._mounts = plan, mounts

    def observe(self, survey: Survey | None, now: float) -> None:
        """Takes the counts and the reports. There are none while Redis is away."""
        self._survey, live = survey, self.deployments.live
        scales, self._scales = self._scales, {}
        if (spec := self.plan.spec) is None:
            return
        for stage in Stage:
            self._scales[stage] = autoscaling.decide(
                getattr(spec, stage),
                spec.idle_seconds,
                current=live[stage].replicas if stage in live else 0,
                count=survey.counts[stage] if survey else None,
                history=scales[stage].history if stage in scales else {},
                now=now,
            )

    def view(self) -> View:
        problem = self.plan.obstacle or self._problem
        if self._survey is None:
            return View(problem=problem)
        templates = {stage: each.template for stage, each in self.deployments.live.items()}
        return replace(View.of(self._survey.reports, templates), problem=problem)

    def deploy(self, now: float) -> None:
        """Call `observe` first."""
        if (spec := self.plan.spec) is None:
            return
        self._problem = verdicts.APPLYING  # which stands if the API server does not answer
        refusals = [self.deployments.ensure(self._manifest(spec, stage), now) for stage in Stage]
        refusal = next(filter(None, refusals), None)
        self._problem = verdicts.stalled("DeploymentRefused", refusal) if refusal else None

    def _manifest(self, spec: PoolSpec, stage: Stage) -> Json:
        replicas, built = self._scales[stage].replicas, self._manifests.get(stage)
        if built is None or built["spec"]["replicas"] != replicas:
            built = manifests.deployment(self.plan.owner, spec, self._mounts, stage, replicas, self._settings)
            self._manifests[stage] = built
        return built
