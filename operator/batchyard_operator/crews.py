"""How the pods of one stage stand. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from batchyard.messages import Stage
from batchyard_operator.objects import Deployment
from batchyard_operator.pods import UNSCHEDULABLE, Pod
from batchyard_operator.verdicts import Verdict, stalled

LONGEST_START_SECONDS = 900
"""After this, a pod that is not ready no longer keeps its stage from scaling down."""
SCHEDULING_SECONDS = 3
"""A new pod may fit nowhere for a moment, as while its claim is being bound."""
ENDING_SECONDS = 40
"""How long a pod that is being deleted may hold what its successor waits for."""

Sightings = Mapping[tuple[str, bool], float]
"""When each pod was first seen, by its uid and by whether it was being deleted."""


def sight(pods: Sequence[Pod], before: Sightings, now: float) -> Sightings:
    return {key: before.get(key, now) for key in ((each.stamp.uid, each.stamp.deleting) for each in pods)}


@dataclass(frozen=True)
class Crew:
    stage: Stage
    deployment: Deployment | None = None
    everyone: Sequence[tuple[Pod, float]] = ()
    """Each with the seconds since it came, or since it began to go."""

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
        room_may_come = any(pod.stamp.deleting and age < ENDING_SECONDS for pod, age in self.everyone)
        return [
            pod
            for pod, age in self.everyone
            if pod.fault
            and pod in self.pods
            and not (pod.fault.reason == UNSCHEDULABLE and (room_may_come or age < SCHEDULING_SECONDS))
        ]

    @property
    def is_proved(self) -> bool:
        """A pod of the latest rollout is ready."""
        return any(pod.is_ready for pod in self.current)

    @property
    def is_starting(self) -> bool:
        """A stuck pod counts only while the stage has no other: a node may be on its way for it."""
        young = [pod for pod, age in self.everyone if age < LONGEST_START_SECONDS and pod in self.pods]
        has_other = any(pod.is_ready for pod in self.pods)
        return any(not pod.is_ready and not (has_other and pod in self.stuck) for pod in young)

    @property
    def is_steady(self) -> bool:
        return len(self.pods) == len(self.current) == self.replicas and not self.is_starting

    @property
    def dispensable(self) -> int:
        """How many may be away in a rollout that has no room to surge: one, besides those that cannot run.

        It stands still until a new pod has proved the template, lest each stuck one cost another old one.
        """
        if self.deployment and not self.is_proved and len(self.current) < len(self.pods):
            return max(self.deployment.max_unavailable, 1)
        return 1 + len(self.stuck)

    @property
    def fault(self) -> Verdict | None:
        """Why the stage lacks some pod of its latest rollout."""
        if self.deployment and (refusal := self.deployment.refusal):
            remedy = "Create what it names, or change the pool or the quota"
            return stalled(
                "PodsRefused", f"the API server refuses the {self.stage} pods: {refusal}. {remedy}"
            )
        faults = [pod.fault for pod in self.stuck if pod.fault and pod in self.current]
        return stalled(min(faults).reason, f"a pod of {self.stage} {min(faults).message}") if faults else None
