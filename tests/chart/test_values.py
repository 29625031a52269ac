"""The chart repeats a few facts of the Python package. These tests keep the two in step, without helm."""

import json
import tomllib
from pathlib import Path

import yaml

from batchyard.resources import crd
from batchyard.resources.specs import PoolSpec

REPOSITORY = Path(__file__).parents[2]
CHART = REPOSITORY / "charts/batchyard"


def test_the_values_schema_has_the_fields_and_bounds_of_a_pools_spec():
    definitions = json.loads((CHART / "values.schema.json").read_text())["definitions"]

    def outline(node):
        node = definitions.get(node.get("$ref", "").rpartition("/")[2], node)
        bounds = {key: node.get(key) for key in ("minimum", "maximum", "pattern")}
        return bounds | {name: outline(field) for name, field in node.get("properties", {}).items()}

    (version,) = yaml.safe_load(crd.render()["modelpools.yaml"])["spec"]["versions"]
    assert outline(definitions["pool"]) == outline(version["schema"]["openAPIV3Schema"]["properties"]["spec"])


def test_the_default_values_are_a_pool_spec():
    PoolSpec.model_validate(yaml.safe_load((CHART / "values.yaml").read_text())["poolDefaults"])


def test_the_chart_asks_for_the_image_that_the_scripts_build():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for script in ("image", "kind-up"):
        assert f"${{IMAGE:-batchyard:{version}}}" in (REPOSITORY / "scripts" / script).read_text()
