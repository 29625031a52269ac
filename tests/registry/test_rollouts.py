"""Tests the state machine that takes a model from its spec to a serving revision."""

import pytest
from msgspec.structs import replace

from batchyard.messages import ModelState, ProcessReport, RolloutEvidence, SourceResolution, Stage
from batchyard.registry.rollouts import Rollout
from batchyard.resources.specs import parse_model

LOADED, BROKEN = ModelState("loaded", loads=1), ModelState("failed", "no weights")
PASSED = RolloutEvidence(has_run_examples=True)


def declare(rollout, /, **spec):
    rollout.declare(parse_model("m", {"source": "hf://org/old", "pool": "shared"} | spec))
    return rollout.entry


def check(rollout, **result):
    draft = rollout.entry.draft
    checked = (
        SourceResolution(**result)
        if result
        else SourceResolution(f"{draft.source.partition('@')[0]}@1", "a-task")
    )
    rollout.observe(lambda pool: [ProcessReport(Stage.PREPROCESS, "", {}, checked={draft.id: checked})])
    return rollout.entry


def report(rollout, revision, *states, evidence=PASSED):
    reports = [
        ProcessReport(stage, "", {revision.id: state}) for stage, state in zip(Stage, states, strict=True)
    ]
    rollout.observe(
        lambda pool: reports if pool == revision.pool else [],
        {rollout.update.id: evidence} if rollout.update else {},
    )
    return rollout.entry


@pytest.fixture
def rollout():
    rollout = Rollout("m")
    assert declare(rollout, parameters={"a": 1}).revision is None
    check(rollout)
    return rollout


def test_code_from_another_repository_keeps_its_commit_until_the_source_or_the_trust_changes():
    def draft_after(**change):
        declare(rollout := Rollout("m"), trustRemoteCode=True)
        serving = check(rollout, source="hf://org/old@1", custom_source="hf://org/code@2").revision
        assert serving.custom_source == "hf://org/code@2"
        return declare(rollout, **{"trustRemoteCode": True} | change).draft

    assert draft_after(timeoutSeconds=5) is None
    assert draft_after(engine="torch").custom_source == "hf://org/code@2"
    assert draft_after(revision="2").custom_source is None
    assert draft_after(source="hf://org/new").custom_source is None
    assert draft_after(trustRemoteCode=False).custom_source is None
    assert draft_after(custom={"model": "a:B"}).custom_source is None


@pytest.mark.parametrize("declared", [{}, {"base": "hf://org/base"}])
def test_a_base_is_part_of_the_revision_and_keeps_its_commit_until_it_is_changed(declared):
    def serving(commit):
        declare(rollout := Rollout("m"), **declared)
        check(rollout, source="hf://org/old@1", base=f"hf://org/base@{commit}")
        return rollout

    def draft_after(**change):
        return declare(serving(2), **declared | change).draft

    assert serving(2).entry.revision.base == "hf://org/base@2"
    assert serving(2).entry.revision.id != serving(3).entry.revision.id
    assert draft_after(timeoutSeconds=5) is None
    assert draft_after(engine="torch").base == "hf://org/base@2"
    assert draft_after(base="hf://org/other").base == "hf://org/other"
    assert (draft_after(revision="2").base or None) == declared.get("base")
    # A new adapter may name another base.
    assert (draft_after(source="hf://org/new").base or None) == ("hf://org/base@2" if declared else None)
    before = serving(2)
    assert declare(Rollout("m", before.resolved, before.serving), **declared) == before.entry


def test_a_check_that_has_ignored_the_base_does_not_count():
    declare(rollout := Rollout("m"), base="hf://org/base")
    assert check(rollout).revision is None


def test_a_first_revision_serves_once_it_is_checked(rollout):
    entry = rollout.entry
    assert (entry.revision.source, entry.task, entry.draft, entry.successor) == (
        "hf://org/old@1",
        "a-task",
        None,
        None,
    )
    rollout.observe(lambda pool: pytest.fail("a model that is served needs no reports"))


@pytest.mark.parametrize(
    "change",
    [
        {"source": "hf://org/new"},
        {"revision": "2"},
        {"engine": "torch"},
        {"batching": {"maxSize": 2}},
        {"pool": "b"},
    ],
)
def test_an_update_takes_over_with_its_parameters_when_every_stage_has_loaded_it(rollout, change):
    old = rollout.entry.revision
    assert declare(rollout, parameters={"a": 2}, **change).revision == old
    new = check(rollout).successor
    entry = report(rollout, new, LOADED, ModelState("loading"), LOADED)
    assert (entry.revision, entry.pool, entry.parameters) == (old, "shared", {"a": 1})
    entry = report(rollout, new, LOADED, ModelState("cold", loads=1), LOADED)
    assert (entry.revision, entry.pool, entry.parameters, entry.successor) == (new, new.pool, {"a": 2}, None)
    assert new.id != old.id


@pytest.mark.parametrize("change", [{"aliases": ["a"]}, {"timeoutSeconds": 5}, {"pinned": True}])
def test_other_edits_take_effect_at_once_and_load_nothing(rollout, change):
    before, after = rollout.entry, declare(rollout, **{"parameters": {"a": 1}} | change)
    assert (after != before, after.revisions) == (True, [before.revision])


def test_a_broken_update_leaves_the_old_revision_serving_and_undoing_it_asks_nothing(rollout):
    before = rollout.entry
    declare(rollout, source="hf://org/new")
    assert check(rollout, error="not found").error == "not found"
    entry = report(rollout, check(rollout).successor, LOADED, BROKEN, LOADED)
    assert (entry.revision, entry.error) == (before.revision, "infer: no weights")
    assert declare(rollout, parameters={"a": 1}) == before


def test_the_old_revision_is_kept_though_new_pods_cannot_load_it_yet(rollout):
    old = rollout.entry.revision
    declare(rollout, revision="untried")
    check(rollout)
    assert report(rollout, old, LOADED, ModelState("failed", "the hub is away"), LOADED).revision == old


def test_a_model_that_moves_is_pinned_only_while_its_own_pool_serves_it(rollout):
    assert not declare(rollout, pool=None).pinned
    assert report(rollout, check(rollout).successor, LOADED, LOADED, LOADED).pinned
    assert declare(rollout).pinned
    assert not report(rollout, check(rollout).successor, LOADED, LOADED, LOADED).pinned


def test_keys_and_the_queue_limit_change_without_disturbing_an_update(rollout):
    spec = {"source": "hf://org/new", "pool": "shared"}
    declare(rollout, **spec)
    failed = report(rollout, check(rollout).successor, LOADED, BROKEN, LOADED)
    assert (failed.max_queued, failed.keys) == (None, None)
    rollout.declare(parse_model("m", spec | {"maxQueued": 7, "apiKeysSecret": "keys"}), keys={"a": "alice"})
    assert rollout.entry == replace(failed, max_queued=7, keys=("a",), key_names={"a": "alice"})
    assert declare(rollout, **spec) == failed


def test_a_model_that_names_a_secret_is_closed_until_it_is_given_keys():
    assert declare(Rollout("m"), apiKeysSecret="keys").keys == ()


def test_a_source_is_resolved_again_only_when_it_or_its_revision_changes(rollout):
    assert declare(rollout, engine="torch").draft.source == "hf://org/old@1"
    assert declare(rollout, revision="2").draft.source == "hf://org/old"


def test_what_was_stored_serves_after_a_restart_whatever_the_spec_has_become(rollout):
    assert declare(Rollout("m", rollout.resolved, rollout.serving), parameters={"a": 1}) == rollout.entry
    edited = declare(Rollout("m", rollout.resolved, rollout.serving), source="hf://org/new")
    assert (edited.revision, edited.draft.source) == (rollout.entry.revision, "hf://org/new")


CODE = {"model": "a:B", "source": "hf://org/code"}


def test_code_and_weights_are_each_resolved_again_only_when_asked():
    rollout = Rollout("m")
    declare(rollout, custom=CODE)
    check(rollout, source="hf://org/old@1", custom_source="hf://org/code@1")
    assert declare(rollout, custom=CODE, pinned=True).draft is None
    assert declare(rollout, custom=CODE, source="hf://org/new").draft.sources == [
        "hf://org/new",
        "hf://org/code@1",
    ]
    other_code = CODE | {"source": "hf://org/other"}
    assert declare(rollout, custom=other_code).draft.sources == ["hf://org/old@1", "hf://org/other"]
    assert declare(rollout, custom=CODE, revision="2").draft.sources == ["hf://org/old", "hf://org/code"]


def test_a_check_that_has_ignored_the_source_of_the_code_does_not_count():
    rollout = Rollout("m")
    declare(rollout, custom=CODE)
    entry = check(rollout, source="hf://org/old@1")
    assert (entry.revision, entry.error, entry.draft is not None) == (None, None, True)


@pytest.mark.parametrize("edit", [{"revision": "2"}, {"source": "hf://org/old@main"}])
def test_the_last_known_version_will_do_at_a_start_but_not_for_an_update(edit):
    rollout = Rollout("m")
    declare(rollout)
    entry = check(rollout, source="hf://org/old@1", error="the hub is away")
    assert (entry.revision.source, entry.error) == ("hf://org/old@1", None)
    declare(rollout, **edit)
    entry = check(rollout, source="hf://org/old@1", error="the hub is away")
    assert (entry.successor, entry.error) == (None, "the hub is away")
    assert check(rollout, source="hf://org/old@2").successor.source == "hf://org/old@2"
