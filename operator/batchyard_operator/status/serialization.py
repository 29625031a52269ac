"""Turns a verdict into a resource's status, and reads back what was stored there. Pure.

Exactly one of Ready, Reconciling and Stalled is True. All three carry
its reason and message.
"""

from datetime import datetime

import msgspec

from batchyard.registry.rollouts import ResolvedSource, Rollout
from batchyard_operator.kube.objects import SERVING, CustomResource, Json, timestamp
from batchyard_operator.status import rules
from batchyard_operator.status.rules import Condition, ConditionType


def of_rollout(rollout: Rollout) -> Json:
    """A model's own fields."""
    serving = rollout.serving
    fields = {
        "task": rollout.entry.task,
        "servingRevision": serving and rules.label(serving.revision),
        # Kept while nothing is served, so that undoing a bad edit brings back the same files.
        "resolved": msgspec.to_builtins(rollout.resolved),
        # As text, since the API server drops nulls and rewrites numbers, and a user's options may hold both.
        SERVING: serving and msgspec.json.encode(serving, order="deterministic").decode(),
    }
    return {key: value for key, value in fields.items() if value is not None}


def stored_resolved(status: Json) -> ResolvedSource | None:
    try:
        return msgspec.convert({"revision": ""} | status.get("resolved", {}), ResolvedSource)
    except msgspec.ValidationError:
        return None


def stored_stall(resource: CustomResource) -> Condition | None:
    """Why this very spec was Stalled, if it was."""
    condition = _stored_condition(resource.status, ConditionType.STALLED)
    if (condition.get("status"), condition.get("observedGeneration")) != ("True", resource.generation):
        return None
    return rules.stalled(condition.get("reason", ""), condition.get("message", ""))


def build(resource: CustomResource, verdict: Condition, fields: Json, now: datetime) -> Json:
    conditions = [_condition(phase, verdict, resource, now) for phase in ConditionType]
    return {"observedGeneration": resource.generation, "conditions": conditions} | fields


def differs(stored: Json, status: Json) -> bool:
    """Whether `status` must be written. Conditions that others have added are not ours to compare."""
    ours = [_stored_condition(stored, phase) for phase in ConditionType]
    return stored | {"conditions": ours} != status


def is_news(stored: Json, verdict: Condition) -> bool:
    """Whether it is worth an Event: each fault is, and becoming ready. The steps in between are not."""
    old = _stored_condition(stored, verdict.phase)
    if verdict.is_bad:
        return (old.get("status"), old.get("message")) != ("True", verdict.message)
    return verdict.phase is ConditionType.READY and (old.get("status"), old.get("reason")) != (
        "True",
        verdict.reason,
    )


def _condition(phase: ConditionType, verdict: Condition, resource: CustomResource, now: datetime) -> Json:
    value = str(phase is verdict.phase)
    old = _stored_condition(resource.status, phase)
    since = old.get("lastTransitionTime") if old.get("status") == value else None
    return {
        "type": phase.value,
        "status": value,
        "reason": verdict.reason,
        "message": verdict.message,
        "observedGeneration": resource.generation,
        "lastTransitionTime": since or timestamp(now),
    }


def _stored_condition(status: Json, phase: ConditionType) -> Json:
    return next((each for each in status.get("conditions", []) if each["type"] == phase), {})
