"""Tests that the committed CRDs and the manual agree with the typed specs."""

import re
from pathlib import Path

import pytest
import yaml

from batchyard.resources import crd
from batchyard.resources.specs import parse_model, parse_model_pool

ROOT = Path(__file__).parents[2]
MODEL, POOL = (
    yaml.safe_load(text)["spec"]["versions"][0]["schema"]["openAPIV3Schema"] for text in crd.render().values()
)
MANUAL = ROOT / "docs/resources.md"


def fields(schema, prefix=""):
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, field
        yield from fields(field, f"{prefix}{name}.")


@pytest.mark.parametrize("folder", ["crds", "charts/batchyard/crds"])
def test_the_committed_crds_are_what_the_specs_generate(folder):
    assert {file.name: file.read_text() for file in (ROOT / folder).iterdir()} == crd.render(), (
        "run `make crds`"
    )


@pytest.mark.parametrize("schema", [MODEL, POOL], ids=["model", "pool"])
def test_every_field_is_typed_and_explained_and_has_no_stored_default(schema):
    for path, field in fields(schema):
        assert (field.get("type") or field["x-kubernetes-int-or-string"]) and field["description"], path
        assert not field.keys() & {"$ref", "anyOf", "default"}, path


def test_a_pool_of_ones_own_has_the_fields_and_rules_of_a_model_pool():
    own = MODEL["properties"]["spec"]["properties"]["dedicatedPool"]
    assert own["properties"] == POOL["properties"]["spec"]["properties"]
    assert own["properties"]["infer"]["x-kubernetes-validations"]


@pytest.mark.parametrize(("heading", "schema"), [("A model's fields", MODEL), ("A pool's fields", POOL)])
def test_the_manual_lists_every_field_and_no_other(heading, schema):
    table = MANUAL.read_text().partition(f"## {heading}")[2].partition("\n## ")[0]
    listed = {
        name.replace("STAGE", stage)
        for name in re.findall(r"^\| `([\w.]+)` \|", table, re.MULTILINE)
        for stage in ("preprocess", "infer", "postprocess")
    }
    leaves = (path for path, field in fields(schema["properties"]["spec"]) if "properties" not in field)
    assert listed == {re.sub(r"^(dedicatedPool)\..*", r"\1", path) for path in leaves}


def test_the_examples_in_the_manual_are_valid():
    parsers = {"InferenceModel": parse_model, "ModelPool": parse_model_pool}
    examples = list(yaml.safe_load_all(re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]))
    for example in examples:
        parsers[example["kind"]](example["metadata"]["name"], example["spec"])
    assert {example["kind"] for example in examples} == parsers.keys()
