"""What the operator knows about a pool's pod, read from its JSON."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

import msgspec

from batchyard_operator.kube.objects import Json, Kind, ObjectVersion, template_of

UNSCHEDULABLE = "Unschedulable"
OUT_OF_MEMORY = "OutOfMemory"
MORE_MEMORY = "Raise the stage's resources.limits.memory"

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_LONGEST_QUOTE = 400


class PodFault(NamedTuple):
    reason: str
    message: str
    """It follows words such as "a pod of infer", and ends with what to do."""


@dataclass(frozen=True)
class Pod:
    name: str
    stamp: ObjectVersion
    replica_set: str
    template: str
    node: str | None
    is_ready: bool
    since: float
    """When it began to go; or else when it last became ready or unready; or else when it came."""
    has_ended: bool
    fault: PodFault | None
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
            stamp=ObjectVersion.of(Kind.POD, metadata),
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


def _unscheduled(conditions: dict[str, Json]) -> PodFault | None:
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("reason") != UNSCHEDULABLE:
        return None
    # The scheduler goes on to say what else it tried, which is longer than the cause.
    cause = _quote(re.split(r" no new claims| preemption:", scheduled.get("message", ""))[0])
    remedy = "Add a node, or change the pool's resources, gpus, nodeSelector or tolerations"
    return PodFault(UNSCHEDULABLE, f"fits on no node: {cause}. {remedy}")


def _container_fault(pod: str, container: Json) -> PodFault | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    reason, cause = waiting.get("reason"), waiting.get("message", "")
    if reason in _PULL_FAILURES:
        # The kubelet's words alternate as it backs off.
        cause = _quote(re.sub(r'^Back-off pulling image "[^"]*"(: ErrImagePull: )?', "", cause) or reason)
        remedy = "Correct the pool's image, or the chart's imagePullSecrets"
        return PodFault("ImagePullFailed", f"cannot pull the image {container['image']}: {cause}. {remedy}")
    if reason == "CreateContainerConfigError":
        remedy = "Create what is missing, or correct the pool's env and envFrom"
        return PodFault("ConfigMissing", f"cannot be given its variables: {_quote(cause)}. {remedy}")
    ended = state.get("terminated") or _last_end(container)
    if not ended or container.get("ready"):
        return None
    if ended.get("reason") == "OOMKilled":
        return PodFault(OUT_OF_MEMORY, f"was killed for memory. {MORE_MEMORY}")
    if ended.get("exitCode") and (reason == "CrashLoopBackOff" or container.get("restartCount", 0) > 1):
        said = _quote(termination_message(ended.get("message", ""))) or "it said nothing"
        remedy = f"See: kubectl logs --previous {pod}"
        return PodFault("CrashLoop", f"exited with code {ended['exitCode']}: {said}. {remedy}")
    return None


def _quote(words: str) -> str:
    return " ".join(words.split())[:_LONGEST_QUOTE].rstrip(".,")


_CUT_RECORD = re.compile(r'\\n((?:[^"\\]|\\[^n])*")\}$')
"""The kubelet keeps 2 KiB, so a record with a traceback may lack its start. This is its last line."""


class _JsonLogRecord(msgspec.Struct):
    """Of a log in JSON."""

    message: str
    traceback: str = ""


def termination_message(log: str) -> str:
    """Its last line. Of a record in JSON, that is the message, and the exception if it has one."""
    line = log.strip().rpartition("\n")[2]
    with suppress(ValueError, RecursionError):
        if not line.startswith('{"') and (cut := _CUT_RECORD.search(line)):
            return msgspec.json.decode(f'"{cut[1]}', type=str)
        record = msgspec.json.decode(line, type=_JsonLogRecord)
        exception = record.traceback.rpartition("\n")[2]
        return record.message if exception in record.message else f"{record.message}: {exception}"
    return line
