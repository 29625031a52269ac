"""Reads and rewrites `managedFields`, the API server's record of who set each field. It does no I/O."""

from typing import Any

Json = dict[str, Any]

MANAGER = "batchyard-operator"
REPLICAS_MANAGER = "batchyard-replicas"
"""The manager that owns `replicas` once our manifest omits it. A field with no owner would be reset to 1."""


def operator_owns_replicas(entries: list[Json]) -> bool:
    return any(_is_ours(each) and "f:replicas" in each["fieldsV1"].get("f:spec", {}) for each in entries)


def adopt_manual_edits(entries: list[Json]) -> list[Json] | None:
    """Return the entries with kubectl's edits of the spec credited to the operator, or None without edits.

    An apply removes only the fields that its own manager owns, so it would leave a field that someone added
    by hand. Fields that other controllers add stay theirs, and so does the annotation that
    `kubectl rollout restart` adds.
    """
    edits = [each for each in entries if _is_manual_edit(each)]
    if not edits or not any(map(_is_ours, entries)):
        return None
    record = []
    for entry in entries:
        fields = entry["fieldsV1"]
        if _is_ours(entry):
            for edit in edits:
                fields = _union(fields, {"f:spec": edit["fieldsV1"]["f:spec"]})
        elif entry in edits:
            fields = {key: value for key, value in fields.items() if key != "f:spec"}
        if fields:
            record.append(entry | {"fieldsV1": fields})
    return record


def _is_ours(entry: Json) -> bool:
    is_an_apply = entry.get("operation") == "Apply" and "subresource" not in entry
    return is_an_apply and entry.get("manager") == MANAGER


def _is_manual_edit(entry: Json) -> bool:
    manager = entry.get("manager", "")
    is_by_hand = manager.startswith("kubectl") and manager != "kubectl-rollout"
    return is_by_hand and "subresource" not in entry and "f:spec" in entry["fieldsV1"]


def _union(one: Json, other: Json) -> Json:
    return {key: _union(one.get(key, {}), other.get(key, {})) for key in one | other}
