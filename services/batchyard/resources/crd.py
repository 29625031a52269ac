"""Generates the CRDs from the typed specs: `python -m batchyard.resources.crd FOLDER...` writes them."""

import sys
from pathlib import Path
from typing import Any

import yaml

from batchyard.resources import specs
from batchyard.resources.base import NAME_LENGTH, NAME_PATTERN, NAME_RULE, Spec
from batchyard.resources.models import SOURCE_PATTERN, SOURCE_RULE
from batchyard.resources.quotas import KEY_NAME_PATTERN, KEY_NAME_RULE

Schema = dict[str, Any]

_KEPT = (
    "type",
    "description",
    "enum",
    "pattern",
    "minimum",
    "maximum",
    "maxLength",
    "maxItems",
    "maxProperties",
    "required",
)
_INT_OR_STRING = "x-kubernetes-int-or-string"


def _text(description: str, **more: str) -> Schema:
    return {"type": "string", "description": description, **more}


def _number(description: str, type: str = "number") -> Schema:
    return {"type": type, "description": description}


_CONDITIONS: Schema = {
    "type": "array",
    "description": "Ready, Reconciling and Stalled.",
    "x-kubernetes-list-type": "map",
    "x-kubernetes-list-map-keys": ["type"],
    "items": {
        "type": "object",
        "required": ["type", "status"],
        "properties": {
            "type": _text("Ready, Reconciling or Stalled."),
            "status": _text("True or False."),
            "reason": _text("The cause, in one word."),
            "message": _text("The cause, in a sentence."),
            "observedGeneration": {"type": "integer", "description": "The generation judged."},
            "lastTransitionTime": _text("When status last changed.", format="date-time"),
        },
    },
}

_ROLLOUT: Schema = {
    "type": "object",
    "description": "The update that is being tested, or that was rejected.",
    "properties": {
        "revision": _text("The candidate, as the header Batchyard-Revision names it."),
        "state": _text("testing, waiting or rejected."),
        "mode": _text("immediate, shadow or canary."),
        "message": _text("What the rollout is doing or waiting for, or why it was rejected."),
        "error": _text("Why the candidate was rejected, or cannot be loaded."),
        "progress": _text("requests/minRequests, in shadow or canary mode."),
        "requests": _number("How many live requests the candidate has had.", "integer"),
        "minRequests": _number("How many it needs before a decision in shadow or canary mode.", "integer"),
        "dropped": _number("The requests that the candidate missed through no fault of its own.", "integer"),
        "agreement": _number("The share of compared answers that agreed, from 0 to 1."),
        "errorRate": _number("The share of its requests that the candidate failed, from 0 to 1."),
        "servingErrorRate": _number("The share of its requests that the serving revision failed."),
        "p50Ms": _number("The candidate's median latency, in milliseconds."),
        "p99Ms": _number("The candidate's 99th percentile of latency, in milliseconds."),
        "servingP50Ms": _number("The serving revision's median latency, in milliseconds."),
        "servingP99Ms": _number("The serving revision's 99th percentile of latency, in milliseconds."),
    },
}

_MODEL_STATUS: Schema = {
    "servingRevision": _text("The revision that requests go to: a commit, for an hf:// source."),
    "servingRevisionName": _text("That revision, as the header Batchyard-Revision names it."),
    "task": _text("The task, as given or detected."),
    "resolved": {
        "type": "object",
        "description": "The source as it was resolved, kept so that a restart serves the same files.",
        "properties": {
            "source": _text("spec.source at that time."),
            "revision": _text("spec.revision at that time."),
            "pinned": _text("The source, fixed to the files that it then meant."),
            "customSource": _text("spec.custom.source at that time."),
            "customPinned": _text("That source, fixed to the code that it then meant."),
            "base": _text("spec.base at that time."),
            "basePinned": _text("The base of a fine-tune, fixed to the files that it then meant."),
        },
    },
    "serving": _text("The operator's record of the revision that serves. It outlasts a failed update."),
    "update": _text("The operator's record of the update under test. It keeps a rejection across restarts."),
    "rollout": _ROLLOUT,
}
_POOL_STATUS: Schema = {"models": {"type": "integer", "description": "How many models name this pool."}}


def _column(name: str, path: str, type: str = "string", **more: int) -> Schema:
    return {"name": name, "type": type, "jsonPath": path, **more}


_READY = '.status.conditions[?(@.type=="Ready")]'
_READY_COLUMNS = [_column("Ready", f"{_READY}.status"), _column("Reason", f"{_READY}.reason")]
_MODEL_COLUMNS = [
    _column("Source", ".spec.source"),
    _column("Pool", ".spec.pool"),
    _column("Task", ".status.task"),
    _column("Serving", ".status.servingRevision", priority=1),
    *_READY_COLUMNS,
    _column("Rollout", ".status.rollout.state"),
    _column("Progress", ".status.rollout.progress", priority=1),
    _column("Agreement", ".status.rollout.agreement", "number", priority=1),
    _column("Errors", ".status.rollout.errorRate", "number", priority=1),
    _column("Serving-Errors", ".status.rollout.servingErrorRate", "number", priority=1),
    _column("P99-ms", ".status.rollout.p99Ms", "number", priority=1),
    _column("Serving-P99-ms", ".status.rollout.servingP99Ms", "number", priority=1),
]
_POOL_COLUMNS = [
    _column("Models", ".status.models", "integer"),
    _column("Room", ".spec.cache.maxModels", "integer"),
    *_READY_COLUMNS,
]
_LAST_COLUMNS = [
    _column("Status", f"{_READY}.message"),
    _column("Age", ".metadata.creationTimestamp", "date"),
]


def _rules(messages: dict[str, str]) -> Schema:
    rules = [{"rule": rule, "message": message} for rule, message in messages.items()]
    return {"x-kubernetes-validations": rules} if rules else {}


def _structural(node: Schema, definitions: Schema) -> Schema:
    """Rewrite JSON Schema as Kubernetes wants it, with no references and no unions with null.

    Defaults are left out too. The API server would store them in each resource, where they would hide the
    chart's.
    """
    if "anyOf" in node:
        node = next(option for option in node["anyOf"] if option.get("type") != "null") | node
    if name := node.get("$ref", "").rpartition("/")[2]:
        node = definitions[name] | node
    schema = {key: node[key] for key in (*_KEPT, _INT_OR_STRING) if key in node}
    if "description" in schema:  # A long docstring's line breaks are not part of its text.
        schema["description"] = schema["description"].replace("\n", " ")
    if name == "JsonValue" and "description" in node:  # A field that takes any value has no type.
        schema["x-kubernetes-preserve-unknown-fields"] = True
    elif "properties" in node:
        schema["properties"] = {key: _structural(sub, definitions) for key, sub in node["properties"].items()}
    elif "items" in node:
        schema["items"] = _structural(node["items"], definitions)
    elif node.get("type") == "object" and (values := _structural(node["additionalProperties"], definitions)):
        schema["additionalProperties"] = values
    elif node.get("type") == "object":
        schema["x-kubernetes-preserve-unknown-fields"] = True
    return schema | _rules(dict(node.get("rules", ())))


def _spec(kind: type[Spec], description: str) -> Schema:
    source = kind.model_json_schema()
    return _structural(source | {"description": description}, source["$defs"])


def _resource(description: str, spec: Schema, status: Schema) -> Schema:
    name = "self.metadata.name"
    name_rule = f"{name}.matches('{NAME_PATTERN}') && size({name}) <= {NAME_LENGTH}"
    generation = {"type": "integer", "description": "The generation that this describes."}
    return {
        "type": "object",
        "description": description,
        **({"required": ["spec"]} if "required" in spec else {}),
        "properties": {
            "spec": spec,
            "status": {
                "type": "object",
                "description": "What the operator last saw.",
                "properties": {"observedGeneration": generation, **status, "conditions": _CONDITIONS},
            },
        },
        **_rules({name_rule: f"metadata.name {NAME_RULE}"}),
    }


def render() -> dict[str, str]:
    """Return the text of each CRD, by the name of its file."""
    model_spec = _spec(specs.ModelSpec, "The model, and how to run it.")
    source_rule = {f"self.matches(r'{SOURCE_PATTERN}')": SOURCE_RULE}
    for parent in (model_spec, model_spec["properties"]["custom"]):
        parent["properties"]["source"] |= _rules(source_rule)
    model_spec["properties"]["base"] |= _rules(source_rule)
    key_name_rule = {f"self.all(name, name.matches(r'{KEY_NAME_PATTERN}'))": KEY_NAME_RULE}
    model_spec["properties"]["quotas"] |= _rules(key_name_rule)
    model = _resource("A model that Batchyard serves at /models/NAME.", model_spec, _MODEL_STATUS)
    pool_spec = _spec(specs.PoolSpec, "The pool's pods. The chart's values give the defaults.")
    pool = _resource("Pods that many InferenceModels share.", pool_spec, _POOL_STATUS)
    return {
        f"{specs.PLURAL}.yaml": _document(specs.KIND, specs.PLURAL, model, _MODEL_COLUMNS),
        f"{specs.POOL_PLURAL}.yaml": _document(specs.POOL_KIND, specs.POOL_PLURAL, pool, _POOL_COLUMNS),
    }


def _document(kind: str, plural: str, schema: Schema, columns: list[Schema]) -> str:
    version = {
        "name": specs.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": columns + _LAST_COLUMNS,
        "schema": {"openAPIV3Schema": schema},
    }
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{specs.GROUP}"},
        "spec": {
            "group": specs.GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.lower()},
            "versions": [version],
        },
    }
    text = yaml.dump(crd, Dumper=_Dumper, sort_keys=False, width=110)
    return f"# Generated from the typed specs by `make crds`.\n{text}"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for file, text in render().items():
            Path(folder, file).write_text(text)
