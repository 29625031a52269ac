"""Checks the manual's links, and compares its reference tables with the code.

tests/resources checks that every field of the resources has a row.
"""

import json
import re
from functools import reduce
from pathlib import Path

import pytest
import yaml

from batchyard.resources.specs import ModelSpec, PoolSpec, parse_model
from batchyard.settings import PREFIX, Settings
from tests import manual
from tests.manual import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STAGES = ("preprocess", "infer", "postprocess")


def defaults(text):
    """Map the name in each table row to its default, which is the code that starts the next cell, or None."""
    rows = re.findall(r"^\| `([\w.]+)` \| ?(?:`([^`]*)`)?", text, re.MULTILINE)
    assert len(dict(rows)) == len(rows)
    return {name: default or None for name, default in rows}


def leaves(tree, prefix=""):
    """Yield the dotted path and the value of each leaf in a nested dict."""
    for name, value in tree.items():
        yield from (
            leaves(value, f"{prefix}{name}.")
            if isinstance(value, dict) and value
            else [(prefix + name, value)]
        )


def test_the_settings_are_those_of_the_code_with_its_defaults(monkeypatch):
    listed = defaults(manual.page("docs/settings.md"))
    assert listed.keys() == {PREFIX + name.upper() for name in Settings.model_fields}
    for name in (*listed, "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    given = {
        name: text.replace("~", str(Path.home())) if (text := listed[PREFIX + name.upper()]) else None
        for name in Settings.model_fields
    }
    empty = {"template": given["template"] or "", "packages": given["packages"] or ()}
    assert Settings(**given | empty).model_dump() == Settings().model_dump()


def test_the_chart_values_are_those_of_the_chart_with_its_defaults():
    listed = {name: yaml.safe_load(text) for name, text in defaults(manual.page("docs/values.md")).items()}
    values = yaml.safe_load((ROOT / "charts/batchyard/values.yaml").read_text())
    assert dict(leaves(listed)) == dict(leaves(values))


def test_the_charts_schema_takes_no_value_that_has_no_row():
    def keys(node):
        return {name: keys(each) for name, each in node.get("properties", {}).items()}

    schema = json.loads((ROOT / "charts/batchyard/values.schema.json").read_text())
    rows = {re.sub(r"^(poolDefaults)\..*", r"\1", name) for name in defaults(manual.page("docs/values.md"))}
    assert dict(leaves(keys(schema))).keys() - {"global"} == rows


@pytest.mark.parametrize(
    ("section", "spec"),
    [("A model's fields", ModelSpec.model_construct(source="")), ("A pool's fields", PoolSpec())],
    ids=["model", "pool"],
)
def test_the_fields_of_the_resources_have_the_defaults_of_the_code(section, spec):
    text = manual.page("docs/resources.md", section)
    listed = {name.replace("STAGE", stage): code for name, code in defaults(text).items() for stage in STAGES}
    for name, code in re.findall(r"^\| `STAGE(\.\w+)` \| `\w+`; infer `(\w+)`", text, re.MULTILINE):
        listed[f"infer{name}"] = code
    # These fields have no default in the spec. The process that applies them takes it from its settings.
    elsewhere = {"maxQueued": Settings().max_items, "sharedMemory.size": f"{Settings().shm_size / 2**30:g}Gi"}
    tree = spec.model_dump(by_alias=True, exclude={"dedicated_pool"})
    for name, code in listed.items():
        default = elsewhere.get(name, reduce(lambda node, key: (node or {}).get(key), name.split("."), tree))
        said = yaml.safe_load(code or "")
        assert said == default or (not default and said in (None, {}) and default not in (0, False)), name


def test_the_fields_of_a_status_are_those_of_the_crds():
    versions = [yaml.safe_load(file.read_text())["spec"]["versions"][0] for file in ROOT.glob("crds/*.yaml")]
    schemas = [each["schema"]["openAPIV3Schema"]["properties"]["status"] for each in versions]
    table = manual.page("docs/resources.md", "Status").partition("```")[0]
    assert defaults(table).keys() == {name for each in schemas for name in each["properties"]}


@pytest.mark.parametrize("server", ["text-embeddings-inference", "Triton", "KServe"])
def test_the_resource_that_replaces_another_server_is_valid(server):
    [(_, code)] = manual.fenced(manual.page("docs/moving.md", f"From {server}"))
    document = yaml.safe_load(code)
    assert parse_model(document["metadata"]["name"], document["spec"]).source == document["spec"]["source"]


def test_the_readme_names_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", manual.page("README.md", "The manual")))
    assert linked == {f"docs/{page.name}" for page in PAGES[1:]}


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("docs/internals/*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, file
