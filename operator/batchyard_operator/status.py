"""Derives a resource's status. Pure, and the only place that writes conditions.

A resource is in one `Phase`, so exactly one of Ready, Reconciling and Stalled is True. All three carry
its reason and message.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from batchyard.messages import ModelState, Report, Revision, Stage
from batchyard.registry.pins import Pin
from batchyard.resources.specs import ModelSpec
from batchyard_operator.objects import Json, Resource


class Phase(StrEnum):
    READY = "Ready"
    RECONCILING = "Reconciling"
    STALLED = "Stalled"


@dataclass(frozen=True)
class Verdict:
    phase: Phase
    reason: str
    message: str
    task: str | None = None


def stalled(reason: str, message: str) -> Verdict:
    return Verdict(Phase.STALLED, reason, message)


def judge(
    pin: Pin, revision: Revision | None, templates: Mapping[Stage, str], reports: Sequence[Report] | None
) -> Verdict:
    """How a model stands whose Deployments are in place. `reports` is None while Redis is away."""
    if pin.error:
        return stalled("SourceFailed", pin.error)
    if revision is None:
        return Verdict(Phase.RECONCILING, "Resolving", "resolving the source")
    if reports is None:
        return Verdict(Phase.RECONCILING, "RedisUnavailable", "the operator cannot reach Redis")

    states: dict[Stage, list[ModelState]] = {stage: [] for stage in Stage}
    for report in reports:
        if report.template == templates[report.stage]:
            states[report.stage].append(report.models.get(revision.id, ModelState("cold")))
    return _judge_stages(states)


def _judge_stages(states: Mapping[Stage, Sequence[ModelState]]) -> Verdict:
    # Infer comes first: it reads the most of a checkpoint, and its error does not vary with the workers'.
    for stage in (Stage.INFER, Stage.PREPROCESS, Stage.POSTPROCESS):
        errors = [state.error or "no cause given" for state in states[stage] if state.state == "failed"]
        if errors and all(state.state != "loaded" for state in states[stage]):  # else the others serve
            return stalled("LoadFailed", f"{stage}: {min(errors)}")
    task = next((state.task for stage in Stage for state in states[stage] if state.task), None)
    if absent := [stage for stage in Stage if not states[stage]]:
        return Verdict(Phase.RECONCILING, "Starting", f"waiting for pods: {', '.join(absent)}", task)
    if loading := [stage for stage in Stage if all(state.state != "loaded" for state in states[stage])]:
        return Verdict(Phase.RECONCILING, "Loading", f"loading in: {', '.join(loading)}", task)
    return Verdict(Phase.READY, "Loaded", "serving", task)


def build(
    resource: Resource, spec: ModelSpec | None, revision: Revision | None, verdict: Verdict, now: datetime
) -> Json:
    """The whole status. `revision` is the one in the registry, if there is one."""
    old = resource.status
    same_spec = old.get("observedGeneration") == resource.generation
    status = {
        "observedGeneration": resource.generation,
        "conditions": [_condition(phase, verdict, resource, now) for phase in Phase],
        "task": (spec and spec.task) or verdict.task or (old.get("task") if same_spec else None),
        # Kept while nothing is served, so that undoing a bad edit brings back the same files.
        "resolved": old.get("resolved"),
    }
    if spec and revision:
        is_commit = revision.source.startswith("hf://")
        status["servingRevision"] = revision.source.partition("@")[2] if is_commit else revision.id
        status["resolved"] = {"source": spec.source, "revision": spec.revision, "pinned": revision.source}
    return {key: value for key, value in status.items() if value is not None}


def differs(stored: Json, status: Json) -> bool:
    """Whether `status` must be written. Conditions that others have added are not ours to compare."""
    ours = [_stored_condition(stored, phase) for phase in Phase]
    return stored | {"conditions": ours} != status


def _condition(phase: Phase, verdict: Verdict, resource: Resource, now: datetime) -> Json:
    value = str(phase is verdict.phase)
    old = _stored_condition(resource.status, phase)
    since = old.get("lastTransitionTime") if old.get("status") == value else None
    return {
        "type": phase.value,
        "status": value,
        "reason": verdict.reason,
        "message": verdict.message,
        "observedGeneration": resource.generation,
        "lastTransitionTime": since or now.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }


def _stored_condition(status: Json, phase: Phase) -> Json:
    return next((each for each in status.get("conditions", []) if each["type"] == phase), {})
