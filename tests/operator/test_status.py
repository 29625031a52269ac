"""Tests how a model's status is derived from its pods' reports, and what is read back from it."""

from datetime import UTC, datetime, timedelta

import pytest

from batchyard.messages import ModelState, ProcessReport, SourceResolution, Stage
from batchyard.registry.rollouts import Rollout
from batchyard.resources.specs import parse_model
from batchyard_operator.kube.objects import stored_serving
from batchyard_operator.status import rules, serialization
from batchyard_operator.status.observer import PoolState
from tests.operator.fakes import COMMIT, condition_of, make_resource

NOW = datetime(2026, 1, 1, tzinfo=UTC)
RESOLVED = f"hf://org/model@{COMMIT}"
CUSTOM = {"model": "a:B", "processor": "a:C", "options": {"none": None, "whole": 1.0}}
LOADED, LOADING = ModelState("loaded", loads=1), ModelState("loading")
FAILED = ModelState("failed", error="config.json is missing")


def checked_rollout():
    rollout = Rollout("minilm")
    rollout.declare(parse_model("minilm", {"source": "hf://org/model", "custom": CUSTOM}))
    checked = {rollout.entry.draft.id: SourceResolution(RESOLVED, "feature-extraction", ("text",))}
    rollout.observe(lambda pool: [ProcessReport(Stage.PREPROCESS, "new", {}, checked=checked)])
    return rollout


ROLLOUT = checked_rollout()


def report(stage, state=LOADED, template="new", revision=ROLLOUT.entry.revision.id):
    return ProcessReport(stage, template, {revision: state})


WORKERS = [report(Stage.PREPROCESS), report(Stage.POSTPROCESS)]
ALL = [*WORKERS, report(Stage.INFER)]


def derive(reports, old=None, generation=1, now=NOW):
    state = PoolState() if reports is None else PoolState.from_reports(reports, dict.fromkeys(Stage, "new"))
    condition = rules.model_condition(ROLLOUT.entry, state, dedicated=True, pvc=None)
    resource = make_resource(status=old, generation=generation)
    new = serialization.build_status(resource, condition, serialization.rollout_fields(ROLLOUT), now)
    condition_of(new, generation)
    return new


@pytest.mark.parametrize(
    ("reports", "reason", "message"),
    [
        (ALL, "Loaded", "serving"),
        ([*ALL, report(Stage.PREPROCESS, LOADING)], "Loaded", "serving"),
        ([*ALL, report(Stage.INFER, FAILED, template="old")], "Loaded", "serving"),
        ([*ALL, report(Stage.INFER, FAILED, revision="old")], "Loaded", "serving"),
        ([], "Starting", "waiting for pods: preprocess, infer, postprocess"),
        ([*WORKERS, report(Stage.INFER, template="old")], "Starting", "waiting for pods: infer"),
        ([*WORKERS, report(Stage.INFER, revision="old")], "Loading", "loading in: infer"),
        ([*WORKERS, report(Stage.INFER, LOADING)], "Loading", "loading in: infer"),
        (None, "RedisUnavailable", "the operator cannot reach Redis"),
        ([report(Stage.INFER, FAILED)], "LoadFailed", "infer: config.json is missing"),
        ([*ALL, report(Stage.PREPROCESS, FAILED)], "Loaded", "serving"),
        (
            [report(Stage.PREPROCESS, FAILED), report(Stage.PREPROCESS, LOADING)],
            "LoadFailed",
            "preprocess: config.json is missing",
        ),
    ],
)
def test_the_current_pods_reports_decide(reports, reason, message):
    new = derive(reports)
    assert condition_of(new, 1) == (
        {"Loaded": "Ready", "LoadFailed": "Stalled"}.get(reason, "Reconciling"),
        reason,
    )
    assert new["conditions"][0]["message"] == message


def test_the_failures_of_a_pod_that_is_being_replaced_do_not_count():
    checked = {"bad": SourceResolution(error="HTTP 401"), "good": SourceResolution(RESOLVED)}
    old = ProcessReport(Stage.PREPROCESS, "old", {"bad": FAILED, "good": LOADED}, checked=checked)
    (seen,) = PoolState.from_reports([old], dict.fromkeys(Stage, "new")).reports
    assert list(seen.models) == list(seen.checked) == ["good"]


def test_a_ready_model_shows_its_commit_and_task():
    new = derive(ALL)
    assert (new["servingRevision"], new["task"]) == (COMMIT, "feature-extraction")
    assert new["resolved"] == {"source": "hf://org/model", "revision": "", "pinned": RESOLVED}


def test_what_serves_is_read_back_exactly():
    stored = derive(ALL)
    assert repr(stored_serving(stored)) == repr(ROLLOUT.serving)
    assert serialization.stored_resolved(stored) == ROLLOUT.resolved


def test_a_transition_time_moves_only_with_its_condition():
    new = derive(ALL, old=derive([]), now=NOW + timedelta(minutes=1))
    times = [condition["lastTransitionTime"] for condition in new["conditions"]]
    assert times == ["2026-01-01T00:01:00Z", "2026-01-01T00:01:00Z", "2026-01-01T00:00:00Z"]


def test_only_a_change_of_ours_is_written():
    old = derive(ALL)
    stored = old | {"conditions": [{"type": "Audited", "status": "True"}, *reversed(old["conditions"])]}
    assert not serialization.differs(stored, derive(ALL[::-1], old=stored, now=NOW + timedelta(hours=1)))
    assert serialization.differs(stored, derive(ALL, old=stored, generation=2))
    assert serialization.differs({}, old)
