import re
from pathlib import Path

import pytest
import yaml

from batchyard.resources import crd
from batchyard.resources.specs import parse_model

ROOT = Path(__file__).parents[2]
SCHEMA = yaml.safe_load(crd.render())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
MANUAL = ROOT / "docs/resources.md"


def fields(schema, prefix=""):
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, field
        yield from fields(field, f"{prefix}{name}.")


@pytest.mark.parametrize("folder", ["crds", "charts/batchyard/crds"])
def test_the_committed_crd_is_what_the_specs_generate(folder):
    assert (ROOT / folder / "inferencemodels.yaml").read_text() == crd.render(), "run `make crds`"


def test_every_field_is_typed_and_explained_and_has_no_stored_default():
    for path, field in fields(SCHEMA):
        assert field["type"] and field["description"], path
        assert not field.keys() & {"$ref", "anyOf", "default"}, path


def test_the_manual_lists_every_field_and_no_other():
    table = MANUAL.read_text().partition("## Fields")[2].partition("\n## ")[0]
    listed = {
        name.replace("WORKERS", stage)
        for name in re.findall(r"^\| `([\w.]+)` \|", table, re.MULTILINE)
        for stage in ("preprocess", "postprocess")
    }
    assert listed == {
        path for path, field in fields(SCHEMA["properties"]["spec"]) if "properties" not in field
    }


def test_the_example_in_the_manual_is_valid():
    example = yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    parse_model(example["metadata"]["name"], example["spec"])
