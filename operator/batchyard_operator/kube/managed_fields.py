"""Reads and rewrites an object's `managedFields`, the API server's record of who set what. Pure."""

from typing import Any

Json = dict[str, Any]

MANAGER = "batchyard-operator"
REPLICAS_MANAGER = "batchyard-replicas"
"""Holds `replicas` when our manifest no longer does. A field that no one holds is reset."""


def sets_replicas(entries: list[Json]) -> bool:
    return any(_is_ours(each) and "f:replicas" in each["fieldsV1"].get("f:spec", {}) for each in entries)


def reclaimed(entries: list[Json]) -> list[Json] | None:
    """The record with kubectl's edits of the spec put down to us, or None if there are none.

    An apply undoes only what its own manager has set, so it would leave a field that someone had added. What
    other controllers add is theirs to keep, and so is the mark of `kubectl rollout restart`.
    """
    edits = [each for each in entries if _is_an_edit(each)]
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


def _is_an_edit(entry: Json) -> bool:
    manager = entry.get("manager", "")
    is_by_hand = manager.startswith("kubectl") and manager != "kubectl-rollout"
    return is_by_hand and "subresource" not in entry and "f:spec" in entry["fieldsV1"]


def _union(one: Json, other: Json) -> Json:
    return {key: _union(one.get(key, {}), other.get(key, {})) for key in one | other}
