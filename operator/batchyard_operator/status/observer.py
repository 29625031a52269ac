"""Joins a pool's pods and its heartbeat reports into a `PoolState`. It does no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from batchyard.messages import OpenBreaker, ProcessReport, Stage
from batchyard_operator.kube.objects import Deployment
from batchyard_operator.kube.pods import UNSCHEDULABLE, Pod
from batchyard_operator.status.conditions import Condition, stalled
from batchyard_operator.status.stage_pods import StagePods, TransitionTimes, transition_times


@dataclass(frozen=True)
class PoolState:
    """All that the status rules know about one pool."""

    redis_error: str | None = "the operator cannot reach Redis"
    """Why the pool's reports could not be read, or None if they were."""
    reports: Sequence[ProcessReport] = ()
    """The reports of all pods. Outdated pods' failures are left out, as their replacements may succeed."""
    up_to_date_reports: Sequence[ProcessReport] = ()
    """The reports of the pods that have their Deployment's latest template."""
    mounted_pvcs: frozenset[str] = frozenset()
    """The PVCs that every reporting pod can read."""
    problem: Condition | None = None
    """Why the Deployments do not match the spec, or the failure of a stage with no ready, current pod.

    It is not always a fault: it is Reconciling while a change is being applied.
    """
    degradation: Condition | None = None
    """Why a stage has fewer pods than it should, although an up-to-date one is ready."""
    is_down: bool = False
    """Whether `problem` leaves a stage with no pod that can serve, not even an outdated one.

    It is False while the pool is asleep, and when `problem` comes from planning or applying.
    """
    is_asleep: bool = False
    """Whether any stage is scaled to zero."""
    breakers: Mapping[str, Sequence[OpenBreaker]] = field(default_factory=dict)
    """The open circuit breakers, by revision id."""

    @property
    def is_replacing_pods(self) -> bool:
        """Whether pods with older settings may still take items, and newer ones are on their way."""
        if self.problem:
            return not self.problem.is_stalled
        return bool(self.redis_error) or len(self.reports) > len(self.up_to_date_reports)

    @classmethod
    def from_reports(cls, reports: Sequence[ProcessReport], templates: Mapping[Stage, str]) -> Self:
        """Sort the reports by whether they carry their stage's latest template hash, given in `templates`."""
        # Backpressure is left out. It changes all the time under load, and each change of the state makes
        # the operator derive the status of every model in the pool again.
        reports = [msgspec.structs.replace(each, backpressured=frozenset()) for each in reports]
        up_to_date = [each for each in reports if each.template == templates.get(each.stage)]
        outdated = [_without_failures(each) for each in reports if each.template != templates.get(each.stage)]
        mounted = frozenset.intersection(*[each.mounted_pvcs for each in reports] or [frozenset()])
        return cls(
            redis_error=None,
            reports=up_to_date + outdated,
            up_to_date_reports=up_to_date,
            mounted_pvcs=mounted,
        )


class PoolObserver:
    """Remembers what has been seen of one pool, and builds its `PoolState`. The loop thread owns it.

    Each pass calls `observe_pods` for each stage, and then `observe_reports`. A stage's failure is remembered
    after its pods have gone, because scaling to zero does not fix it.
    """

    def __init__(self, mounted_pvcs: frozenset[str]) -> None:
        self.stages = {stage: StagePods(stage) for stage in Stage}
        self.working_pvcs = mounted_pvcs
        """The PVCs that pods have started with, or that were mounted before this operator started."""
        self._reports: Sequence[ProcessReport] = ()
        self._breakers: Mapping[str, Sequence[OpenBreaker]] = {}
        self._redis_error = PoolState.redis_error
        self._transition_times: dict[Stage, TransitionTimes] = {}
        self._failures: dict[Stage, tuple[str, Condition | None]] = {}
        """The template hash that each stage last ran with, and its failure if it had one."""

    def observe_pods(
        self, stage: Stage, deployment: Deployment | None, pods: Sequence[Pod], now: float, wall_time: float
    ) -> None:
        # The failure of an extra replica must not stall a working stage once that has scaled to zero.
        # Nor must a pod that was only waiting, such as for a new node.
        _, failure = self._failures.get(stage, ("", None))
        if self.stages[stage].latest_template_works or (failure and not failure.is_stalled):
            self._failures.pop(stage, None)
        times = transition_times(pods, self._transition_times.get(stage, {}), now, wall_time)
        self._transition_times[stage] = times
        with_ages = [(pod, now - times[pod.meta.uid, pod.last_transition]) for pod in pods]
        self.stages[stage] = StagePods(stage, deployment, with_ages)
        if deployment and deployment.replicas:
            self._failures[stage] = deployment.template_hash, self.stages[stage].failure

    def observe_reports(self, reports: Sequence[ProcessReport], redis_error: str | None) -> None:
        """Take the pool's heartbeat reports, or the reason why Redis gave none."""
        self._reports, self._redis_error = reports, redis_error
        if reports:
            self.working_pvcs = frozenset.intersection(*(each.mounted_pvcs for each in reports))
        if (infer := self.stages[Stage.INFER].deployment) and infer.replicas:
            up_to_date = (each for each in reports if each.template == infer.template_hash)
            if cause := min((each.no_gpu for each in up_to_date if each.no_gpu), default=None):
                remedy = "Give the pool a CUDA image, and the runtimeClassName that its nodes need"
                failure = stalled("GPUMissing", f"a pod of infer has no GPU: {cause}. {remedy}")
                self._failures[Stage.INFER] = infer.template_hash, failure

    def observe_breakers(self, breakers: Mapping[str, Sequence[OpenBreaker]]) -> None:
        """Take the open breakers without their countdowns, which would change the state every second."""
        self._breakers = {
            id: [each._replace(retry_after=0) for each in found] for id, found in breakers.items()
        }

    def state(self, deployments: Mapping[Stage, Deployment], problem: Condition | None) -> PoolState:
        """Build the pool's state. `problem` comes from planning or applying, and outranks any pod's failure.

        `deployments` may have been applied since the pods were observed. Their pods are then still to come.
        """
        if self._redis_error:
            return PoolState(self._redis_error, problem=problem)
        templates = {stage: each.template_hash for stage, each in deployments.items()}
        failures = self._current_failures(deployments)
        working = {stage for stage in failures if self.stages[stage].template_works(templates[stage])}
        state = replace(
            PoolState.from_reports(self._reports, templates),
            is_asleep=any(not each.replicas for each in deployments.values()),
            breakers=self._breakers,
        )
        broken = next((stage for stage in failures if stage not in working), None)
        if problem or broken is None:
            degradation = next((failures[stage] for stage in failures if stage in working), None)
            return replace(state, problem=problem, degradation=degradation)
        failure = failures[broken]
        outdated = (each for each in state.reports if each not in state.up_to_date_reports)
        if any(each.stage is broken and not each.no_gpu for each in outdated):
            message = f"{failure.message}. The earlier pods serve on"
            return replace(state, problem=replace(failure, message=message))
        return replace(state, problem=failure, is_down=not state.is_asleep)

    def _current_failures(self, deployments: Mapping[Stage, Deployment]) -> dict[Stage, Condition]:
        """Return the failures of the latest templates.

        Infer's comes first, because workers may be waiting to be scheduled beside it. For the same reason,
        an unschedulable worker is no failure while infer is scaled to zero.
        """
        infer_is_asleep = Stage.INFER in deployments and not deployments[Stage.INFER].replicas
        failures = {}
        for stage in sorted(self._failures):  # "infer" sorts first.
            template_hash, failure = self._failures[stage]
            if not failure or stage not in deployments or template_hash != deployments[stage].template_hash:
                continue
            if not (infer_is_asleep and stage is not Stage.INFER and failure.reason == UNSCHEDULABLE):
                failures[stage] = failure
        return failures


def _without_failures(report: ProcessReport) -> ProcessReport:
    return msgspec.structs.replace(
        report,
        models={id: state for id, state in report.models.items() if not state.error},
        checked={id: checked for id, checked in report.checked.items() if not checked.error},
    )
