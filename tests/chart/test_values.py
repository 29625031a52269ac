"""The chart repeats a few facts of the Python package. These tests keep the two in step, without helm."""

import json
import tomllib
from pathlib import Path

import pytest
import yaml

from batchyard.resources.specs import InferSpec, PoolSpec, WorkerSpec

REPOSITORY = Path(__file__).parents[2]
CHART = REPOSITORY / "charts/batchyard"


@pytest.mark.parametrize(("name", "spec"), [("pool", PoolSpec), ("worker", WorkerSpec), ("infer", InferSpec)])
def test_the_values_schema_has_the_fields_and_bounds_of_the_spec(name, spec):
    def bounds(schema):
        return {key: (each.get("minimum"), each.get("maximum")) for key, each in schema["properties"].items()}

    definitions = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    assert bounds(definitions[name]) == bounds(spec.model_json_schema())


def test_the_default_values_are_a_pool_spec():
    PoolSpec.model_validate(yaml.safe_load((CHART / "values.yaml").read_text())["poolDefaults"])


def test_the_chart_asks_for_the_image_that_the_scripts_build():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for script in ("image", "kind-up"):
        assert f"${{IMAGE:-batchyard:{version}}}" in (REPOSITORY / "scripts" / script).read_text()
