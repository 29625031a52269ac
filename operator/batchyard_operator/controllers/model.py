"""Follows one model from its plan to its registry entry and its status. No I/O lives here."""

from collections.abc import Mapping, Sequence

from batchyard.messages import ProcessReport, ServedModel, Stage
from batchyard.registry.rollouts import Rollout, is_in_progress
from batchyard_operator.kube.objects import Json, Kind, SecretKeys, stored_serving
from batchyard_operator.planning.planner import ModelPlan, PoolPlan
from batchyard_operator.status import rules, serialization
from batchyard_operator.status.rules import Condition, ConditionType, PoolState

_FOUND_BY_PODS = ("SourceFailed", "LoadFailed")


class ModelController:
    def __init__(self, plan: ModelPlan) -> None:
        """It starts from what the resource's status holds. Call `declare` next."""
        stored = plan.resource.status
        self.plan = plan
        self.moved = True
        """Its status may have changed for some cause other than its pool's view."""
        self._rollout = Rollout(
            plan.resource.name, serialization.stored_resolved(stored), stored_serving(stored)
        )
        self._keys: SecretKeys | None = None
        stall = serialization.stored_stall(plan.resource)
        self._earlier_failure = stall if stall and stall.reason in _FOUND_BY_PODS else None

    @property
    def entry(self) -> ServedModel:
        return self._rollout.entry

    @property
    def waits_for(self) -> set[Stage]:
        """The stages that must not sleep. A check that has failed is tried again, by preprocess alone."""
        if is_in_progress(self.entry):
            return set(Stage)
        return {Stage.PREPROCESS} if self.entry.draft else set()

    def declare(
        self, plan: ModelPlan, running: Mapping[str, PoolPlan], secrets: Mapping[str, SecretKeys]
    ) -> None:
        """`running` has the pools that can serve, by name."""
        old, self.plan = self.plan, plan
        if (old.spec, old.source, old.obstacle) != (plan.spec, plan.source, plan.obstacle):
            self._earlier_failure, self.moved = None, True
        self.moved |= old.resource is not plan.resource
        serving = self._rollout.serving
        home = running.get(serving.revision.pool) if serving else None
        has_home = home and (home.owner.kind is Kind.POOL or home.owner.key == plan.resource.key)
        if serving and (plan.outranked or not has_home):
            self._rollout.abandon()
            self.moved = True
        self._declare_rollout(self._keys_among(secrets))

    def rekey(self, secrets: Mapping[str, SecretKeys]) -> None:
        if (keys := self._keys_among(secrets)) != self._keys:
            self._declare_rollout(keys)

    def advance(self, views: Mapping[str, PoolState]) -> bool:
        """Says whether its entry changed."""
        changed = self._rollout.observe(lambda pool: self._reports(pool, views[pool]))
        self.moved |= changed
        return changed

    def judge(self, views: Mapping[str, PoolState]) -> tuple[Condition, Json]:
        """Its verdict, and the other fields of its status."""
        self.moved = False
        verdict = self._verdict(views)
        if self.plan.secret and self._keys:
            verdict = rules.with_keys(verdict, self.plan.secret, self._keys.fault)
        return verdict, serialization.of_rollout(self._rollout)

    def _keys_among(self, secrets: Mapping[str, SecretKeys]) -> SecretKeys | None:
        name = self.plan.secret
        return (secrets.get(name) or SecretKeys.unread(name)) if name else None

    def _declare_rollout(self, keys: SecretKeys | None) -> None:
        plan = self.plan
        self.moved |= keys != self._keys
        self._keys = keys
        obstacle = plan.obstacle.message if plan.obstacle else None
        self._rollout.declare(
            plan.spec, source=plan.source, obstacle=obstacle, keys=keys.digests if keys else ()
        )

    def _verdict(self, views: Mapping[str, PoolState]) -> Condition:
        plan, spec = self.plan, self.plan.spec
        if plan.obstacle:
            return rules.despite(self.entry, plan.obstacle)
        verdict = rules.of_model(self.entry, views[plan.pool], dedicated=not spec.pool, claim=spec.pvc)
        stall = serialization.stored_stall(plan.resource) if verdict.reason == rules.ASLEEP.reason else None
        if stall and stall.reason == "LoadFailed":  # sleep has not mended it
            return stall
        if verdict.phase is not ConditionType.RECONCILING:
            self._earlier_failure = None
        # A new operator has a failed update tried again. Until the pods have answered, it is still failed.
        return self._earlier_failure or verdict

    def _reports(self, pool: str, view: PoolState) -> Sequence[ProcessReport]:
        """None until every pod mounts the source, since any of them may be handed a request."""
        claim = self.plan.spec.pvc
        return () if claim and pool == self.plan.pool and claim not in view.mounted else view.reports
