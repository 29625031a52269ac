"""Tests how `batchyard serve` reads its files, and follows changes to them."""

import codecs
import json
import os
from pathlib import Path

import pytest
import yaml

from batchyard.errors import SetupError
from batchyard.local import file_scanner
from batchyard.local.watcher import EMPTY_FILE_GRACE_SECONDS, ResourceWatcher
from tests.local.declared import model
from tests.stacks import model_pool, save

EXAMPLES = Path(__file__).parents[2] / "examples"
YAML = """\
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: a}
spec:
  source: hf://org/model
  revision: 2026-03-01
"""


def declare(*targets, pvc_dir=None):
    return ResourceWatcher(list(map(str, targets)), pvc_dir)


def names(watcher):
    return [model.name for model in watcher.plan.models]


def settle(watcher):
    watcher.refresh()
    watcher.refresh()
    return names(watcher)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + YAML.encode(),
        YAML.replace("\n", "\r\n").encode("utf-16"),
        f"---\n# nothing\n---\napiVersion: v1\nkind: Secret\ndata: {{}}\n---\n{YAML}---\n".encode(),
    ],
    ids=["byte order mark", "windows", "among other documents"],
)
def test_yaml_is_read_as_people_save_it(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content)
    (only,) = declare(tmp_path / "a.yaml").plan.models
    assert (only.name, only.spec.revision) == ("a", "2026-03-01")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("source", "sorce", "a: spec: unknown field 'sorce': did you mean 'source'?"),
        ("spec:", "specs:", "unknown field 'specs'"),
        ("InferenceModel", "InferenceModle", "kind must be InferenceModel or ModelPool, not InferenceModle"),
        ("v1alpha1", "v1", "apiVersion must be batchyard.dev/v1alpha1, not batchyard.dev/v1"),
        ("{name: a}", "{}", "metadata.name is required"),
        ("  revision", "\trevision", "line 6: not valid YAML"),
        ("revision", "source", "line 6: not valid YAML: 'source' is given twice"),
        ("2026", "\x00", "not YAML text"),
        ("2026-03-01", '"\\ud83d"', "line 6: not valid YAML: an escape stands for half"),
        (
            "revision: 2026-03-01",
            "dedicatedPool: {env: [{nme: A}]}",
            "a: spec.dedicatedPool.env.0: unknown field",
        ),
        ("revision: 2026-03-01", "dedicatedPool: {env: [{name: A=B}]}", "a: spec.dedicatedPool.env.0.name: "),
        (
            "revision: 2026-03-01",
            "dedicatedPool: {infer: {resources: {limts: 3}}}",
            "a: spec.dedicatedPool.infer",
        ),
        ("InferenceModel", "ModelPool", "a: spec: unknown field 'source'"),
        pytest.param(
            "2026-03-01", "[" * 200_000, "line 6: not valid YAML: it is nested", id="nested without end"
        ),
        (YAML, "- a list", "each document must be a Kubernetes object"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, old, new, message):
    (tmp_path / "a.yaml").write_text(YAML.replace(old, new))
    with pytest.raises(SetupError) as raised:
        declare(tmp_path / "a.yaml")
    assert str(raised.value).startswith(f"{tmp_path / 'a.yaml'}: {message}")


def test_json_is_yaml_too(tmp_path):
    (tmp_path / "a.yaml").write_text(json.dumps(model("a", parameters={"face": "😀"})))
    assert declare(tmp_path).plan.models[0].spec.parameters == {"face": "😀"}


def test_folders_of_sources_lie_beside_the_file_unless_pvcs_have_their_own(tmp_path):
    file = save(tmp_path / "a.yaml", model("a", source="file://../x"), model("b", source="pvc://claim/x"))
    sources = [each.spec.source for each in declare(file).plan.models]
    assert sources == [f"file://{tmp_path.parent}/x", f"file://{tmp_path}/claim/x"]
    assert (
        declare(file, pvc_dir=tmp_path / "all").plan.models[1].spec.source == f"file://{tmp_path}/all/claim/x"
    )


def test_a_hub_id_is_served_under_a_plain_name_and_its_own():
    (only,) = declare("hf://Org/all-MiniLM_L6.v2@main").plan.models
    assert (only.name, only.spec.aliases) == (
        "all-minilm-l6-v2",
        ["Org/all-MiniLM_L6.v2", "all-MiniLM_L6.v2"],
    )
    with pytest.raises(SetupError, match="hf://gpt2: must be hf://ORG/NAME"):
        declare("hf://gpt2")


def test_files_come_and_go_in_a_folder(tmp_path):
    first = save(tmp_path / "a.yaml", model("a"))
    watcher = declare(tmp_path)
    save(tmp_path / "b.yml", model("b"))
    assert settle(watcher) == ["a", "b"]
    first.unlink()
    assert settle(watcher) == ["b"]


def test_a_file_caught_half_saved_or_broken_changes_nothing(tmp_path, caplog):
    file = save(tmp_path / "a.yaml", model("a"))
    watcher = declare(file)
    file.write_text("")
    watcher.refresh()
    assert names(watcher) == ["a"]
    save(file, model("a", sorce=""))
    assert settle(watcher) == settle(watcher) == ["a"]
    assert caplog.text.count("unknown field 'sorce'") == 1


def test_a_save_that_stalls_with_the_file_empty_removes_no_model_but_an_empty_file_does_in_time(tmp_path):
    file, now = save(tmp_path / "a.yaml", model("a")), [0.0]
    watcher = ResourceWatcher([str(file)], None, lambda: now[0])
    file.write_text("")
    for now[0] in (0, 0.25, 0.5, EMPTY_FILE_GRACE_SECONDS - 1):
        assert settle(watcher) == ["a"]
    now[0] = EMPTY_FILE_GRACE_SECONDS
    assert settle(watcher) == []


def test_the_model_declared_first_keeps_a_name(tmp_path, caplog):
    save(tmp_path / "z.yaml", model("old", aliases=["shared"]))
    watcher = declare(tmp_path)
    save(tmp_path / "a.yaml", model("new", aliases=["shared"]), model("old"))
    assert settle(watcher) == ["old"]
    assert watcher.plan.models[0].spec.aliases == ["shared"]
    assert "new is not served: the name 'shared' is taken by the older model 'old'" in caplog.text
    assert "old is not served: another model has that name" in caplog.text


def test_other_sources_are_left_as_written(tmp_path):
    sources = ["s3://bucket/a/../b", "configmap://code", "hf://org/model@v1"]
    file = save(tmp_path / "a.yaml", *(model(f"m{at}", source=each) for at, each in enumerate(sources)))
    assert [each.spec.source for each in declare(file).plan.models] == sources


def test_yaml_is_read_without_libyaml_too(tmp_path, monkeypatch):
    monkeypatch.setattr(yaml, "__with_libyaml__", False)
    (tmp_path / "a.yaml").write_text(YAML)
    assert declare(tmp_path).plan.models[0].spec.revision == "2026-03-01"


def test_a_pool_may_start_before_it_has_models_but_not_in_place_of_broken_ones(tmp_path):
    save(tmp_path / "pool.yaml", model_pool())
    assert list(declare(tmp_path).plan.pools) == ["shared"]
    save(tmp_path / "a.yaml", model("a", pol="shared"))
    with pytest.raises(SetupError, match="did you mean 'pool'"):
        declare(tmp_path)


def test_a_lasting_error_is_reported_once(tmp_path, caplog):
    save(tmp_path / "a.yaml", model("a"), model("a"))
    watcher = declare(tmp_path)
    save(tmp_path / "b.yaml", model("b"))
    assert settle(watcher) == ["a", "b"]
    assert caplog.text.count("another model has that name") == 1


def test_a_secret_that_is_not_yaml_is_not_repeated_in_the_error(tmp_path):
    (tmp_path / "a.yaml").write_text("apiVersion: v1\nkind: Secret\nstringData: {token: *hunter2}")
    with pytest.raises(SetupError, match=r"line 3: not valid YAML: found undefined alias$"):
        declare(tmp_path)


def test_only_a_file_that_has_changed_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(file_scanner, "COARSEST_CLOCK_SECONDS", 0)
    for name in "abc":
        save(tmp_path / f"{name}.yaml", model(name))
    watcher = declare(tmp_path)
    read, opened = set(), Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *how, **more: read.add(path.name) or opened(path, *how, **more)
    )
    assert not watcher.refresh()
    assert not read

    save(tmp_path / "b.yaml", model("b"), model("d"))
    read.clear()
    assert settle(watcher) == ["a", "b", "c", "d"]
    assert read == {"b.yaml"}


def test_two_saves_that_the_file_system_cannot_tell_apart_are_both_seen(tmp_path, monkeypatch):
    file = save(tmp_path / "a.yaml", model("a"))
    first, stat = file.stat(), os.stat
    monkeypatch.setattr(file_scanner, "COARSEST_CLOCK_SECONDS", 3600)
    monkeypatch.setattr(os, "stat", lambda path, **more: first if path == str(file) else stat(path, **more))
    watcher = declare(tmp_path)
    save(file, model("b"))
    assert settle(watcher) == ["b"]


@pytest.mark.parametrize("file", sorted(EXAMPLES.rglob("*.yaml")), ids=lambda file: file.name)
def test_each_example_declares_all_that_its_models_need(file):
    plan = declare(file).plan
    assert (plan.errors, {each.obstacle for each in plan.models}) == ([], {None})
