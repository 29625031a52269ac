"""One pass over the namespace: observe, decide, then write what differs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from batchyard.broker.control import Control
from batchyard.broker.wire import Survey
from batchyard.errors import BrokerUnavailable, describe
from batchyard.messages import Count, Stage
from batchyard.registry.pins import Pins
from batchyard.resources.specs import ModelSpec, PoolSpec
from batchyard_operator import autoscaling, manifests, plans, status
from batchyard_operator.cluster import Cluster
from batchyard_operator.deployments import Deployments
from batchyard_operator.objects import Resource
from batchyard_operator.plans import Plan
from batchyard_operator.settings import OperatorSettings
from batchyard_operator.status import Verdict

log = logging.getLogger(__name__)


class Reconciler:
    """Call `observe` when the cluster may have changed. Each tick, `publish`, then `reconcile` each plan."""

    def __init__(self, settings: OperatorSettings, cluster: Cluster, control: Control, pins: Pins) -> None:
        self._settings = settings
        self._cluster = cluster
        self._control = control
        self._pins = pins
        self._deployments = Deployments(cluster)
        self._plans: list[Plan] | None = None
        self._histories: dict[tuple[str, Stage], autoscaling.History] = {}
        self._redis_answers = True

    @property
    def plans(self) -> Sequence[Plan]:
        return self._plans or ()

    def observe(self) -> None:
        # No counts are read while listing fails, and that time must not pass for idleness.
        histories, self._histories = self._histories, {}
        # The garbage collector is at work on a resource that is being deleted: do not fight it.
        resources = [resource for resource in self._cluster.resources() if not resource.deleting]
        self._deployments.refresh({manifests.name(each.name, stage) for each in resources for stage in Stage})
        self._plans = plans.make(resources, self._settings.pool_defaults, self._deployments)
        uids = {resource.uid for resource in resources}
        self._pins.keep(uids)
        self._histories = {key: history for key, history in histories.items() if key[0] in uids}

    def publish(self, now: float) -> None:
        """Writes the whole registry. This runs every tick, since Redis may have restarted empty."""
        if self._plans is None:
            return  # Until the first listing, an empty registry would take every model away.
        for plan in self._plans:
            if plan.spec and not plan.obstacle:
                plan.pin = plan.resource.stored_pin(plan.spec) or self._pins.get(
                    plan.resource.uid, plan.spec, now
                )
        try:
            self._control.publish([entry for plan in self._plans if (entry := plan.entry)])
        except BrokerUnavailable as error:
            self._lose_redis(error)
        else:
            if not self._redis_answers:
                log.info("Redis answers again")
            self._redis_answers = True

    def reconcile(self, plan: Plan, now: float) -> None:
        """Brings one model's Deployments and status up to date."""
        resource, spec, verdict = plan.resource, plan.spec, plan.obstacle
        if plan.outranked:
            for stage in Stage:
                self._deployments.remove(manifests.name(resource.name, stage), resource.name)
        if spec and not verdict:
            survey = self._survey(resource.name)
            verdict = self._deploy(resource, spec, survey, now) or self._judge(plan, spec, survey)
        assert verdict, "a plan without a spec has an obstacle"
        self._report(plan, verdict)

    def _deploy(
        self, resource: Resource, spec: ModelSpec, survey: Survey | None, now: float
    ) -> Verdict | None:
        """Returns a verdict only if a Deployment is refused."""
        refusals = []
        for stage in Stage:
            count = survey.counts[stage] if survey else None
            replicas = self._replicas(resource, spec.dedicated_pool, stage, count, now)
            manifest = manifests.deployment(resource, spec, stage, replicas, self._settings)
            if refusal := self._deployments.ensure(manifest, now):
                refusals.append(refusal)
        return status.stalled("DeploymentRefused", refusals[0]) if refusals else None

    def _replicas(
        self, resource: Resource, pool: PoolSpec, stage: Stage, count: Count | None, now: float
    ) -> int:
        if stage is Stage.INFER:
            return 1
        replicas, self._histories[resource.uid, stage] = autoscaling.decide(
            getattr(pool, stage),
            pool.idle_seconds,
            current=self._deployments.replicas(manifests.name(resource.name, stage)),
            count=count,
            history=self._histories.get((resource.uid, stage), {}),
            now=now,
        )
        return replicas

    def _judge(self, plan: Plan, spec: ModelSpec, survey: Survey | None) -> Verdict:
        pool = plan.resource.name
        templates = {stage: manifests.template_hash(pool, spec, stage, self._settings) for stage in Stage}
        return status.judge(plan.pin, plan.revision, templates, survey.reports if survey else None)

    def _report(self, plan: Plan, verdict: Verdict) -> None:
        resource = plan.resource
        new = status.build(resource, plan.spec, plan.revision, verdict, datetime.now(UTC))
        if status.differs(resource.status, new):
            self._cluster.write_status(resource, new)
            plan.resource = replace(resource, status=new)
            log.info("%s is %s: %s", resource.name, verdict.phase, verdict.message)

    def _survey(self, pool: str) -> Survey | None:
        """None while Redis is away. One failure stands for the tick, lest every model wait out a timeout."""
        try:
            return self._control.survey(pool) if self._redis_answers else None
        except BrokerUnavailable as error:
            self._lose_redis(error)
            return None

    def _lose_redis(self, error: BrokerUnavailable) -> None:
        if self._redis_answers:
            log.warning("replicas stay as they are: %s", describe(error))
        self._redis_answers = False
