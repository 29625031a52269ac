"""Generates the CRD from the typed specs: `python -m batchyard.resources.crd` prints it."""

from typing import Any

import yaml

from batchyard.resources import specs

Schema = dict[str, Any]

_KEPT = ("type", "description", "enum", "pattern", "minimum", "maximum", "maxLength", "required")
_CLASSES = {spec.__name__: spec for spec in specs.Spec.__subclasses__()}


def _text(description: str, **more: str) -> Schema:
    return {"type": "string", "description": description, **more}


_STATUS: Schema = {
    "type": "object",
    "description": "What the operator last saw.",
    "properties": {
        "observedGeneration": {"type": "integer", "description": "The generation that this describes."},
        "servingRevision": _text("The revision that requests go to: a commit, for an hf:// source."),
        "task": _text("The task, as given or detected."),
        "resolved": {
            "type": "object",
            "description": "The source as it was resolved, kept so that a restart serves the same files.",
            "properties": {
                "source": _text("spec.source at that time."),
                "revision": _text("spec.revision at that time."),
                "pinned": _text("The source, fixed to one commit."),
            },
        },
        "conditions": {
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
        },
    },
}

_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = [
    {"name": "Source", "type": "string", "jsonPath": ".spec.source"},
    {"name": "Task", "type": "string", "jsonPath": ".status.task"},
    {"name": "Ready", "type": "string", "jsonPath": f"{_READY}.status"},
    {"name": "Status", "type": "string", "jsonPath": f"{_READY}.message"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]


def _rules(messages: dict[str, str]) -> Schema:
    rules = [{"rule": rule, "message": message} for rule, message in messages.items()]
    return {"x-kubernetes-validations": rules} if rules else {}


def _structural(node: Schema, definitions: Schema) -> Schema:
    """Rewrites JSON Schema as Kubernetes wants it: no references, and no unions with null.

    Defaults are left out too. Stored in a resource, they would hide the chart's.
    """
    if "anyOf" in node:
        node = next(option for option in node["anyOf"] if option.get("type") != "null") | node
    rules: dict[str, str] = {}
    if name := node.get("$ref", "").rpartition("/")[2]:
        node, rules = definitions[name] | node, _CLASSES[name].rules
    schema = {key: node[key] for key in _KEPT if key in node}
    if "properties" in node:
        schema["properties"] = {key: _structural(sub, definitions) for key, sub in node["properties"].items()}
    elif "items" in node:
        schema["items"] = _structural(node["items"], definitions)
    elif node["type"] == "object" and "type" in node["additionalProperties"]:
        schema["additionalProperties"] = node["additionalProperties"]
    elif node["type"] == "object":
        schema["x-kubernetes-preserve-unknown-fields"] = True
    return schema | _rules(rules)


def _schema() -> Schema:
    source = specs.ModelSpec.model_json_schema()
    spec = _structural(source | {"description": "The model, and how to run it."}, source["$defs"])
    spec |= _rules(specs.ModelSpec.rules)
    spec["properties"]["source"] |= _rules({f"self.matches(r'{specs.SOURCE_PATTERN}')": specs.SOURCE_RULE})
    name = "self.metadata.name"
    name_rule = f"{name}.matches('{specs.NAME_PATTERN}') && size({name}) <= {specs.NAME_LENGTH}"
    return {
        "type": "object",
        "description": "A model that Batchyard serves at /models/NAME.",
        "required": ["spec"],
        "properties": {"spec": spec, "status": _STATUS},
        **_rules({name_rule: f"metadata.name {specs.NAME_RULE}"}),
    }


def render() -> str:
    version = {
        "name": specs.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": _COLUMNS,
        "schema": {"openAPIV3Schema": _schema()},
    }
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{specs.PLURAL}.{specs.GROUP}"},
        "spec": {
            "group": specs.GROUP,
            "scope": "Namespaced",
            "names": {"kind": specs.KIND, "plural": specs.PLURAL, "singular": specs.KIND.lower()},
            "versions": [version],
        },
    }
    return "# Generated from the typed specs by `make crds`.\n" + yaml.dump(
        crd, Dumper=_Dumper, sort_keys=False, width=110
    )


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


if __name__ == "__main__":
    print(render(), end="")
