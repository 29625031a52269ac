"""Turns a verdict into a resource's status, and reads back what was stored there. Pure.

A resource is in one `Phase`, so exactly one of Ready, Reconciling and Stalled is True. All three carry
its reason and message.
"""

from datetime import UTC, datetime

import msgspec

from batchyard.registry.rollouts import Release, Resolved, Rollout
from batchyard_operator import verdicts
from batchyard_operator.objects import Json, Resource
from batchyard_operator.verdicts import Phase, Verdict

SERVING = "serving"


def of_rollout(rollout: Rollout) -> Json:
    """A model's own fields."""
    serving = rollout.serving
    fields = {
        "task": rollout.entry.task,
        "servingRevision": serving and verdicts.label(serving.revision),
        # Kept while nothing is served, so that undoing a bad edit brings back the same files.
        "resolved": msgspec.to_builtins(rollout.resolved),
        # As text, since the API server drops nulls and rewrites numbers, and a user's options may hold both.
        SERVING: serving and msgspec.json.encode(serving, order="deterministic").decode(),
    }
    return {key: value for key, value in fields.items() if value is not None}


def stored_resolved(status: Json) -> Resolved | None:
    try:
        return msgspec.convert({"revision": ""} | status.get("resolved", {}), Resolved)
    except msgspec.ValidationError:
        return None


def stored_serving(status: Json) -> Release | None:
    try:
        return msgspec.json.decode(status.get(SERVING, ""), type=Release)
    except msgspec.DecodeError:
        return None


def stored_stall(resource: Resource) -> Verdict | None:
    """Why this very spec was Stalled, if it was."""
    condition = _stored_condition(resource.status, Phase.STALLED)
    if (condition.get("status"), condition.get("observedGeneration")) != ("True", resource.generation):
        return None
    return verdicts.stalled(condition.get("reason", ""), condition.get("message", ""))


def build(resource: Resource, verdict: Verdict, fields: Json, now: datetime) -> Json:
    conditions = [_condition(phase, verdict, resource, now) for phase in Phase]
    return {"observedGeneration": resource.generation, "conditions": conditions} | fields


def differs(stored: Json, status: Json) -> bool:
    """Whether `status` must be written. Conditions that others have added are not ours to compare."""
    ours = [_stored_condition(stored, phase) for phase in Phase]
    return stored | {"conditions": ours} != status


def is_news(stored: Json, verdict: Verdict) -> bool:
    """Whether it is worth an Event: each fault is, and becoming ready. The steps in between are not."""
    old = _stored_condition(stored, verdict.phase)
    if verdict.is_bad:
        return (old.get("status"), old.get("message")) != ("True", verdict.message)
    return verdict.phase is Phase.READY and (old.get("status"), old.get("reason")) != ("True", verdict.reason)


def timestamp(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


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
        "lastTransitionTime": since or timestamp(now),
    }


def _stored_condition(status: Json, phase: Phase) -> Json:
    return next((each for each in status.get("conditions", []) if each["type"] == phase), {})
