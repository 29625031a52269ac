"""Builds the JSON of a status from a `Condition`, and reads back what an earlier pass stored. It is pure.

A status always lists Ready, Reconciling and Stalled. Exactly one of them is True, and all three carry the
same reason and message. A model's status also records its rollout, so that a new operator can resume it.
"""

import dataclasses
from datetime import datetime

import msgspec
from pydantic.alias_generators import to_camel

from batchyard.messages import RolloutPhase, RolloutProgress
from batchyard.registry.candidates import PendingUpdate, ResolvedSource
from batchyard.registry.rollouts import Rollout
from batchyard_operator.kube.objects import SERVING, CustomResource, Json, timestamp
from batchyard_operator.status.conditions import REJECTED, Condition, ConditionType, revision_label, stalled

NEWER_FIELDS = frozenset({"servingRevisionName", "update", "rollout"})
"""The fields of a model's status that the CRD of release 0.1.0 does not have."""
_PROGRESS_FIELDS = {each.name: to_camel(each.name) for each in dataclasses.fields(RolloutProgress)}


def build_status(resource: CustomResource, condition: Condition, fields: Json, now: datetime) -> Json:
    """Build a whole status from the condition that is True and the status's other `fields`."""
    conditions = [_build_condition(each, condition, resource, now) for each in ConditionType]
    return {"observedGeneration": resource.generation, "conditions": conditions} | fields


def rollout_fields(rollout: Rollout, progress: RolloutProgress | None = None) -> Json:
    """Return the fields that a model's status has besides its conditions."""
    serving, update = rollout.serving, rollout.update
    fields = {
        "task": rollout.entry.task,
        "servingRevision": serving and revision_label(serving.revision),
        "servingRevisionName": rollout.entry.revision_name,
        # This is kept even while nothing serves, so that undoing a bad edit brings back the same files.
        "resolved": msgspec.to_builtins(rollout.resolved),
        # This is stored as text, because the API server would drop the nulls and rewrite the numbers in a
        # user's options.
        SERVING: serving and _as_text(serving),
        # An update that is only loading has no evidence to keep, and `resolved` already fixes its files.
        "update": _as_text(update) if update and update.phase is not RolloutPhase.LOADING else None,
        "rollout": progress and _progress_fields(progress),
    }
    return _without_nulls(fields)


def stored_update(status: Json) -> PendingUpdate | None:
    """Read `status.update`, or return None if it is absent or malformed."""
    try:
        return msgspec.json.decode(status.get("update", ""), type=PendingUpdate)
    except msgspec.DecodeError:
        return None


def stored_progress(status: Json) -> RolloutProgress | None:
    """Read `status.rollout`, or return None if it is absent or malformed."""
    if not (stored := status.get("rollout")):
        return None
    try:
        return msgspec.convert(
            {name: stored.get(key) for name, key in _PROGRESS_FIELDS.items()}, RolloutProgress
        )
    except msgspec.ValidationError:
        return None


def stored_resolved(status: Json) -> ResolvedSource | None:
    """Read `status.resolved`, or return None if it is absent or malformed."""
    try:
        return msgspec.convert({"revision": ""} | status.get("resolved", {}), ResolvedSource)
    except msgspec.ValidationError:
        return None


def stored_stalled_condition(resource: CustomResource) -> Condition | None:
    """Return the stored Stalled condition, if it is True and is about the resource's current spec."""
    stored = _stored_condition(resource.status, ConditionType.STALLED)
    if (stored.get("status"), stored.get("observedGeneration")) != ("True", resource.generation):
        return None
    return stalled(stored.get("reason", ""), stored.get("message", ""))


def differs(stored: Json, status: Json) -> bool:
    """Return whether `status` must be written. Conditions that other controllers have added are ignored."""
    ours = [_stored_condition(stored, each) for each in ConditionType]
    return stored | {"conditions": ours} != status


def deserves_event(stored: Json, condition: Condition) -> bool:
    """Return whether the condition is a new warning or a new way of being Ready. Progress gets no Event."""
    if condition.reason == REJECTED:
        return False  # `RolloutReporter` announces it once, however often another condition covers it.
    old = _stored_condition(stored, condition.type)
    if condition.is_warning:
        return (old.get("status"), old.get("message")) != ("True", condition.message)
    is_new = (old.get("status"), old.get("reason")) != ("True", condition.reason)
    return condition.type is ConditionType.READY and is_new


def _as_text(record: msgspec.Struct) -> str:
    return msgspec.json.encode(record, order="deterministic").decode()


def _progress_fields(progress: RolloutProgress) -> Json:
    fields = {key: getattr(progress, name) for name, key in _PROGRESS_FIELDS.items()}
    if progress.mode != "immediate":  # A column of `kubectl get` cannot join two fields.
        fields["progress"] = f"{progress.requests}/{progress.min_requests}"
    return _without_nulls(fields)


def _without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _build_condition(
    condition_type: ConditionType, current: Condition, resource: CustomResource, now: datetime
) -> Json:
    value = str(condition_type is current.type)
    old = _stored_condition(resource.status, condition_type)
    unchanged_since = old.get("lastTransitionTime") if old.get("status") == value else None
    return {
        "type": condition_type.value,
        "status": value,
        "reason": current.reason,
        "message": current.message,
        "observedGeneration": resource.generation,
        "lastTransitionTime": unchanged_since or timestamp(now),
    }


def _stored_condition(status: Json, condition_type: ConditionType) -> Json:
    return next((each for each in status.get("conditions", []) if each["type"] == condition_type), {})
