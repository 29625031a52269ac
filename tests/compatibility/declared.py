"""Collects the facts that a codebase declares, which can be read with no stack running."""

import json
import subprocess
import sys
from pathlib import Path

import yaml

from tests.compatibility import facts
from tests.programs import HELM

_CHART = "charts/batchyard"
_CHANGES_WITH_EACH_RELEASE = ("app.kubernetes.io/version", "batchyard.json", "groups")
"""These keys hold the chart's version, its dashboard and its alert rules."""


def python_interfaces(codebase):
    """Return the facts of the exports, the commands and the settings, under those three names."""
    modules = [codebase.entry_points[name].partition(":")[0] for name in ("batchyard", "batchyard-operator")]
    command = [sys.executable, "-P", Path(__file__).with_name("introspect.py"), *modules]
    found = json.loads(subprocess.check_output(command, env=codebase.environment()))
    settings = {}
    for prefix, schema in found["settings"]:
        for name, field in schema["properties"].items():
            variable = f"{prefix}{name}".upper()
            # The fields within BATCHYARD_POOL_DEFAULTS are among those of the resources.
            settings |= {variable: True} | (
                {} if "$ref" in field else facts.of_schema(field, variable, schema)
            )
            if name not in schema.get("required", ()):
                settings[f"{variable} is optional"] = True
    return found | {"settings": settings}


def resource_fields(codebase):
    """Return the names, versions and fields of the CRDs that the chart installs."""
    found = {}
    for file in sorted((codebase.root / _CHART / "crds").glob("*.yaml")):
        spec = yaml.safe_load(file.read_text())["spec"]
        kind = spec["names"]["kind"]
        found |= facts.flatten({key: spec[key] for key in ("group", "names", "scope")}, kind)
        for version in spec["versions"]:
            path = f"{kind}/{version['name']}"
            found[f"{path} is served"] = version["served"]
            found |= facts.of_schema(version["schema"]["openAPIV3Schema"], path)
    return found


def chart_values(codebase):
    return facts.of_schema(json.loads((codebase.root / _CHART / "values.schema.json").read_text()), "values")


def chart_objects(codebase, release):
    """Return the objects that the chart makes, their selectors, and what each set of values changes in them.

    The values are laid over the release's defaults, as `helm upgrade --reuse-values` lays them. Selectors
    matter because Kubernetes refuses an upgrade that changes one.
    """
    plain = _render(codebase, release, {})
    found = {path: value for path, value in plain.items() if ".spec.selector." in path or ".kind" in path}
    for name, values in release.input("values.yaml").items():
        changed = _render(codebase, release, values)
        effects = facts.differences(changed, plain)
        effects |= {f"{path} is left out": True for path in plain.keys() - changed.keys() if ".kind" in path}
        found |= {f"with {name}: {path}": value for path, value in effects.items()}
    return found


def _render(codebase, release, values):
    command = [HELM, "template", codebase.root / _CHART, "--kube-version=1.34.0"]
    command += ["--values", release.recorded / "default-values.json", "--values", "-"]
    found = {}
    for each in yaml.safe_load_all(subprocess.check_output(command, input=json.dumps(values), text=True)):
        if each:
            ignore = (*_CHANGES_WITH_EACH_RELEASE, "password")  # The password is random.
            found |= facts.flatten(each, f"{each['kind']}/{each['metadata']['name']}", ignore)
    return found
