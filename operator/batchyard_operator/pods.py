"""What the operator knows about a pool's pod, read from its JSON."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

from batchyard_operator import last_words
from batchyard_operator.objects import Json, Kind, Stamp, template_of

UNSCHEDULABLE = "Unschedulable"
OUT_OF_MEMORY = "OutOfMemory"
MORE_MEMORY = "Raise the stage's resources.limits.memory"

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_LONGEST_QUOTE = 400


class Fault(NamedTuple):
    reason: str
    message: str
    """It follows words such as "a pod of infer", and ends with what to do."""


@dataclass(frozen=True)
class Pod:
    name: str
    stamp: Stamp
    replica_set: str
    template: str
    node: str | None
    is_ready: bool
    since: float
    """When it began to go; or else when it last became ready or unready; or else when it came."""
    has_ended: bool
    fault: Fault | None
    restarts_at_memory_kill: int | None
    """Set if that is how its container last ended."""
    labels: dict[str, str]
    annotations: dict[str, str]

    @property
    def deployment(self) -> str:
        return self.replica_set.rpartition("-")[0]

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, status = body["metadata"], body.get("status", {})
        conditions = {each["type"]: each for each in status.get("conditions", [])}
        owners = {each["kind"]: each["name"] for each in metadata.get("ownerReferences", [])}
        is_ready = conditions.get("Ready", {}).get("status") == "True"
        containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
        faults = [
            _unscheduled(conditions),
            *(_container_fault(metadata["name"], each) for each in containers),
        ]
        killed = (each for each in containers if _last_end(each).get("reason") == "OOMKilled")
        return cls(
            name=metadata["name"],
            stamp=Stamp.of(Kind.POD, metadata),
            replica_set=owners.get("ReplicaSet", ""),
            template=template_of(body["spec"]),
            node=body["spec"].get("nodeName"),
            is_ready=is_ready,
            since=_since(metadata, conditions.get("Ready", {})),
            has_ended=status.get("phase") in ("Failed", "Succeeded"),
            fault=None if is_ready else next(filter(None, faults), None),
            restarts_at_memory_kill=next((each["restartCount"] for each in killed), None),
            labels=metadata.get("labels", {}),
            annotations=metadata.get("annotations", {}),
        )


def _since(metadata: Json, ready: Json) -> float:
    when = (
        metadata.get("deletionTimestamp") or ready.get("lastTransitionTime") or metadata["creationTimestamp"]
    )
    return datetime.fromisoformat(when).timestamp() - float(metadata.get("deletionGracePeriodSeconds", 0))


def _last_end(container: Json) -> Json:
    ended: Json = container.get("lastState", {}).get("terminated", {})
    return ended


def _unscheduled(conditions: dict[str, Json]) -> Fault | None:
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("reason") != UNSCHEDULABLE:
        return None
    # The scheduler goes on to say what else it tried, which is longer than the cause.
    cause = _quote(re.split(r" no new claims| preemption:", scheduled.get("message", ""))[0])
    remedy = "Add a node, or change the pool's resources, gpus, nodeSelector or tolerations"
    return Fault(UNSCHEDULABLE, f"fits on no node: {cause}. {remedy}")


def _container_fault(pod: str, container: Json) -> Fault | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    reason, cause = waiting.get("reason"), waiting.get("message", "")
    if reason in _PULL_FAILURES:
        # The kubelet's words alternate as it backs off.
        cause = _quote(re.sub(r'^Back-off pulling image "[^"]*"(: ErrImagePull: )?', "", cause) or reason)
        remedy = "Correct the pool's image, or the chart's imagePullSecrets"
        return Fault("ImagePullFailed", f"cannot pull the image {container['image']}: {cause}. {remedy}")
    if reason == "CreateContainerConfigError":
        remedy = "Create what is missing, or correct the pool's env and envFrom"
        return Fault("ConfigMissing", f"cannot be given its variables: {_quote(cause)}. {remedy}")
    ended = state.get("terminated") or _last_end(container)
    if not ended or container.get("ready"):
        return None
    if ended.get("reason") == "OOMKilled":
        return Fault(OUT_OF_MEMORY, f"was killed for memory. {MORE_MEMORY}")
    if ended.get("exitCode") and (reason == "CrashLoopBackOff" or container.get("restartCount", 0) > 1):
        said = _quote(last_words.of(ended.get("message", ""))) or "it said nothing"
        remedy = f"See: kubectl logs --previous {pod}"
        return Fault("CrashLoop", f"exited with code {ended['exitCode']}: {said}. {remedy}")
    return None


def _quote(words: str) -> str:
    return " ".join(words.split())[:_LONGEST_QUOTE].rstrip(".,")
