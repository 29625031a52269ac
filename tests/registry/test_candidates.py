"""Tests how an update passes through its examples and its live traffic, and what a restart keeps."""

import math

import msgspec
import pytest

from batchyard.errors import SetupError
from batchyard.messages import ProcessReport, RolloutCounts, RolloutEvidence, RolloutPolicy, Stage
from batchyard.registry.candidates import PendingUpdate
from batchyard.registry.progress import IDLE_SECONDS, progress_of
from batchyard.registry.readiness import is_in_progress, is_pending
from batchyard.registry.rollouts import Rollout
from batchyard.resources.rollouts import RolloutSpec
from batchyard.resources.specs import parse_model
from tests.registry.test_rollouts import BROKEN, LOADED, PASSED, check, declare, report

NEW = {"source": "hf://org/new"}
SHADOW = NEW | {"rollout": {"mode": "shadow"}}
CUSTOM = {"custom": {"model": "a:B", "processor": "a:C"}}
EXAMPLES = {"examples": [{"inputs": "hi", "expect": 1}]}
FAILED = RolloutEvidence(has_run_examples=True, example_failure="examples[0] got 2")


def counted(requests, **counts):
    return RolloutEvidence(RolloutCounts(requests, **counts), has_run_examples=True)


def serving(**spec):
    declare(rollout := Rollout("m"), **spec)
    check(rollout)
    return rollout


def load(rollout, /, **spec):
    """Declare an update, and have the pool check and load it, while no gateway says anything."""
    declare(rollout, **spec)
    return report(rollout, check(rollout).successor, LOADED, LOADED, LOADED, evidence=None)


def witness(rollout, evidence):
    """Show the rollout some evidence, while its pool is scaled to zero."""
    rollout.observe(lambda pool: [], {rollout.entry.candidate.id: evidence})
    return rollout.entry


def restart(rollout, /, **spec):
    stored = msgspec.json.decode(msgspec.json.encode(rollout.update), type=PendingUpdate)
    declare(restarted := Rollout("m", rollout.resolved, rollout.serving, stored), **spec)
    return restarted


def test_the_policy_that_is_published_has_the_defaults_of_the_spec():
    assert RolloutSpec().model_dump() == msgspec.structs.asdict(RolloutPolicy())


def test_a_built_in_model_takes_over_only_when_a_gateway_has_run_its_sample():
    rollout = serving()
    old, entry = rollout.entry.revision, load(rollout, **NEW)
    assert (entry.revision, entry.candidate.phase, is_in_progress(entry)) == (old, "examples", True)
    assert witness(rollout, RolloutEvidence()) == entry
    after = witness(rollout, PASSED)
    assert (after.revision, after.candidate, after.successor) == (entry.successor, None, None)
    assert after.revision_name == entry.candidate.name


def test_a_custom_model_without_examples_needs_no_gateway():
    rollout = serving(**CUSTOM)
    assert declare(rollout, **CUSTOM, parameters={"a": 1}).parameters == {"a": 1}
    assert load(rollout, **CUSTOM | NEW).revision.source == "hf://org/new@1"


def test_an_edit_of_the_parameters_is_tested_without_a_load_and_changes_the_name():
    rollout = serving(parameters={"a": 1})
    before, entry = rollout.entry, declare(rollout, parameters={"a": True})
    assert (entry.revisions, entry.candidate.phase) == ([before.revision], "examples")
    assert entry.revision_name == before.revision_name != entry.candidate.name
    assert witness(rollout, PASSED).parameters["a"] is True


def test_editing_only_the_examples_or_the_rollout_starts_nothing():
    rollout = serving()
    assert rollout.entry == declare(rollout, **EXAMPLES, rollout={"mode": "canary"})


def test_a_failed_example_unloads_the_candidate_and_undoing_the_edit_clears_it():
    rollout = serving()
    before = rollout.entry
    assert [each.expect for each in load(rollout, **NEW | EXAMPLES).candidate.examples] == [1]
    entry = witness(rollout, FAILED)
    assert (entry.revisions, is_pending(entry)) == ([before.revision], False)
    assert entry.error == f"revision {entry.candidate.name} was rejected: examples[0] got 2"
    assert declare(rollout) == before


def test_a_first_revision_must_answer_its_examples_but_gets_no_live_test():
    for evidence, serves in ((PASSED, True), (FAILED, False)):
        rollout = Rollout("m")
        assert load(rollout, **SHADOW | EXAMPLES).revision is None
        entry = witness(rollout, evidence)
        assert (entry.revision is not None, entry.error is None) == (serves, serves)
    assert serving(**SHADOW).entry.revision


def test_a_load_that_fails_during_the_examples_is_shown_and_is_no_rejection():
    rollout = serving()
    new = load(rollout, **NEW).successor
    entry = report(rollout, new, LOADED, BROKEN, LOADED, evidence=None)
    assert (entry.error, entry.successor, progress_of(entry, None).state) == (
        "infer: no weights",
        new,
        "waiting",
    )
    assert report(rollout, new, LOADED, LOADED, LOADED).revision == new


def test_a_candidate_that_waits_for_traffic_lets_its_pool_sleep_and_says_so():
    load(rollout := serving(), **SHADOW)
    entry = witness(rollout, counted(99))
    assert (is_pending(entry), is_in_progress(entry)) == (True, False)
    assert progress_of(entry, counted(99)).state == "testing"
    idle = progress_of(entry, RolloutEvidence(RolloutCounts(99), idle_seconds=IDLE_SECONDS))
    assert (idle.state, idle.message) == ("waiting", "shadow mode, waiting for traffic: 99 of 100 requests")
    assert witness(rollout, counted(100)).revision == entry.successor


def test_lost_evidence_promotes_nothing():
    load(rollout := serving(), **SHADOW)
    entry = witness(rollout, counted(99))
    rollout.observe(lambda pool: [], {})
    assert rollout.entry is entry
    assert witness(rollout, RolloutEvidence(RolloutCounts(1))) is entry
    assert restart(rollout, **SHADOW).entry == entry


def test_manual_promotion_waits_until_the_mode_is_immediate():
    load(rollout := serving(), **NEW, rollout={"mode": "canary", "promote": "manual"})
    entry = witness(rollout, counted(100))
    progress = progress_of(entry, counted(100))
    assert (progress.state, "set rollout.mode to immediate" in progress.message) == ("waiting", True)
    assert declare(rollout, **NEW, rollout={"promote": "manual"}).successor == entry.successor
    assert report(rollout, entry.successor, LOADED, LOADED, LOADED).revision == entry.successor


@pytest.mark.parametrize(
    ("edit", "keeps_evidence"),
    [
        ({"rollout": {"mode": "shadow", "percent": 50, "minRequests": 500}}, True),
        ({"aliases": ["a"]}, True),
        ({"rollout": {"mode": "canary"}}, False),
        ({"parameters": {"a": 1}}, False),
        ({"timeoutSeconds": 5}, False),
        (EXAMPLES, False),
    ],
)
def test_an_edit_keeps_the_evidence_only_if_it_still_applies(edit, keeps_evidence):
    load(rollout := serving(), **SHADOW)
    before, after = witness(rollout, counted(50)), declare(rollout, **SHADOW | edit)
    assert (after.successor, after.draft) == (before.successor, None)
    assert (after.candidate.id == before.candidate.id, after.candidate.phase == "traffic") == (
        keeps_evidence,
    ) * 2


def test_a_rejection_outlasts_restarts_and_obstacles_until_the_spec_changes():
    load(rollout := serving(), **SHADOW)
    disagreeing = counted(100, compared=100, agreed=90)
    rejected = witness(rollout, disagreeing)
    assert progress_of(rejected, None).state == "rejected"

    rollout = restart(rollout, **SHADOW)
    assert witness(rollout, counted(1000)) == rejected
    rollout.declare(parse_model("m", SHADOW | {"pool": "shared"}), obstacle="no pool")
    assert (rollout.entry.error, rollout.entry.candidate) == ("no pool", None)
    assert declare(rollout, **SHADOW) == rejected

    new = declare(rollout, **NEW, rollout={"mode": "shadow", "minAgreement": 0.9}).successor
    assert report(rollout, new, LOADED, LOADED, LOADED, evidence=disagreeing).revision == new


def test_a_candidate_with_another_task_cannot_share_requests():
    declare(rollout := serving(), **SHADOW)
    checked = check(rollout, source="hf://org/new@1", task="another-task")
    assert checked.candidate.phase == "rejected"
    assert "set rollout.mode to immediate" in checked.error


def test_the_reports_that_count_are_those_of_the_pool_that_the_model_moves_to():
    declare(rollout := serving(), pool="other", rollout={"mode": "canary"})
    new = check(rollout).successor
    reports = [ProcessReport(stage, "", {new.id: LOADED}) for stage in Stage]
    rollout.observe(lambda pool: reports if pool == "other" else [], {rollout.update.id: PASSED})
    assert (rollout.entry.pool, rollout.entry.as_candidate().pool) == ("shared", "other")
    assert rollout.entry.candidate.phase == "traffic"


@pytest.mark.parametrize("value", [math.nan, [{"score": math.inf}]])
def test_an_example_may_not_hold_a_number_that_the_registry_would_turn_into_null(value):
    with pytest.raises(SetupError, match=r"spec\.examples\.0\.expect.*finite"):
        parse_model("m", NEW | {"examples": [{"inputs": "hi", "expect": value}]})
