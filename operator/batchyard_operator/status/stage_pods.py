"""How the pods of one stage stand. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from batchyard.messages import Stage
from batchyard_operator.kube.objects import Deployment
from batchyard_operator.kube.pods import UNSCHEDULABLE, Pod
from batchyard_operator.status.rules import Condition, stalled

LONGEST_START_SECONDS = 900
"""After this, a pod that is not ready no longer keeps its stage from scaling down."""
SCHEDULING_SECONDS = 3
"""A new pod may fit nowhere for a moment, as while its claim is being bound."""
ENDING_SECONDS = 40
"""How long a pod that is being deleted may hold what its successor waits for."""

Sightings = Mapping[tuple[str, float], float]
"""By a pod's uid and its `since`, that moment on our own clock."""


def sight(pods: Sequence[Pod], before: Sightings, now: float, wall_time: float) -> Sightings:
    keys = ((each.stamp.uid, each.since) for each in pods)
    return {(uid, since): before.get((uid, since), now - max(wall_time - since, 0)) for uid, since in keys}


@dataclass(frozen=True)
class StagePods:
    stage: Stage
    deployment: Deployment | None = None
    everyone: Sequence[tuple[Pod, float]] = ()
    """Each with the seconds for which it has been as it is."""

    @property
    def replicas(self) -> int:
        return self.deployment.replicas if self.deployment else 0

    @cached_property
    def pods(self) -> list[Pod]:
        """Those that are to stay."""
        return [pod for pod, _ in self.everyone if not pod.stamp.deleting and not pod.has_ended]

    @cached_property
    def current(self) -> list[Pod]:
        """Those of the latest rollout."""
        return [pod for pod in self.pods if self.deployment and pod.template == self.deployment.template]

    @cached_property
    def stuck(self) -> list[Pod]:
        """Those with a fault that time alone will not mend."""
        return [
            pod
            for pod, age in self.everyone
            if pod.fault
            and pod in self.pods
            and not (pod.fault.reason == UNSCHEDULABLE and (self._has_one_ending or age < SCHEDULING_SECONDS))
        ]

    @cached_property
    def _starting(self) -> list[Pod]:
        """Stuck ones too."""
        young = (pod for pod, age in self.everyone if age < LONGEST_START_SECONDS)
        return [pod for pod in young if pod in self.pods and not pod.is_ready]

    @cached_property
    def _has_one_ending(self) -> bool:
        return any(pod.stamp.deleting and age < ENDING_SECONDS for pod, age in self.everyone)

    @property
    def ready(self) -> int:
        return sum(pod.is_ready for pod in self.pods)

    @property
    def is_proved(self) -> bool:
        """A pod of the latest rollout is ready."""
        return self.deployment is not None and self.has_proved(self.deployment.template)

    def has_proved(self, template: str | None) -> bool:
        return any(pod.is_ready and pod.template == template for pod in self.pods)

    @property
    def is_starting(self) -> bool:
        """A stuck pod counts only while the stage has no other: a node may be on its way for it."""
        return any(not self.ready or pod not in self.stuck for pod in self._starting)

    @property
    def is_steady(self) -> bool:
        return len(self.pods) == len(self.current) == self.replicas and not self.is_starting

    @property
    def lacking(self) -> int:
        """The replicas that are not ready, and are not about to be."""
        is_refused = self.deployment and self.deployment.refusal
        expected = self.replicas if is_refused else min(self.replicas, len(self.pods))
        return max(expected - self.ready - sum(pod not in self.stuck for pod in self._starting), 0)

    def fewest_ready(self, template: str) -> int:
        """How many must stay ready in a rollout to `template` with no room to surge: all that are, but one.

        The number stands while pods are being replaced, or each new one would cost another old one. It falls
        again only if the new template has proved itself, and its other pods wait for the old ones' room.
        """
        live, afresh = self.deployment, max(self.ready - 1, 0)
        if live is None or not live.max_unavailable:
            return afresh
        is_outdated = len(self.current) < len(self.pods)
        is_rolling = is_outdated or len({pod.replica_set for pod in self.pods}) > 1
        standing = max(live.replicas - live.max_unavailable, 0)
        if template != live.template:
            return min(standing, self.ready) if is_rolling else afresh
        if self._has_one_ending or len(self.pods) < live.replicas:
            return standing
        lacks_room = any(pod.fault and pod.fault.reason == UNSCHEDULABLE for pod in self.stuck)
        is_jammed = is_outdated and self.is_proved and lacks_room and not self.is_starting
        return standing if is_rolling and not is_jammed else afresh

    @property
    def fault(self) -> Condition | None:
        """Why the stage lacks some pod of its latest rollout."""
        if self.deployment and (refusal := self.deployment.refusal):
            remedy = "Create what it names, or change the pool or the quota"
            return stalled(
                "PodsRefused", f"the API server refuses the {self.stage} pods: {refusal}. {remedy}"
            )
        faults = [pod.fault for pod in self.stuck if pod.fault and pod in self.current]
        return stalled(min(faults).reason, f"a pod of {self.stage} {min(faults).message}") if faults else None
