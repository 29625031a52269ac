from datetime import UTC, datetime, timedelta

import pytest

from batchyard.messages import ModelState, Report, Stage
from batchyard.registry import entries
from batchyard.registry.pins import Pin
from batchyard.resources.specs import parse_model
from batchyard_operator import status
from tests.operator.standins import COMMIT, make_resource, phase_of

NOW = datetime(2026, 1, 1, tzinfo=UTC)
PINNED = Pin(f"hf://org/model@{COMMIT}")
SPEC = parse_model("minilm", {"source": "hf://org/model"})
REVISION = entries.entry("minilm", SPEC, PINNED).revision
LOADED = ModelState("loaded", task="feature-extraction")
FAILED = ModelState("failed", error="config.json is missing")


def report(stage, state=LOADED, template="new", revision=REVISION.id):
    return Report(stage, template, {revision: state})


WORKERS = [report(Stage.PREPROCESS), report(Stage.POSTPROCESS)]
ALL = [*WORKERS, report(Stage.INFER)]


def derive(reports, pin=PINNED, old=None, generation=1, now=NOW):
    revision = REVISION if pin.source else None
    verdict = status.judge(pin, revision, dict.fromkeys(Stage, "new"), reports)
    new = status.build(make_resource(old, generation), SPEC, revision, verdict, now)
    phase_of(new, generation)
    return new


@pytest.mark.parametrize(
    ("reports", "phase", "reason", "message"),
    [
        (ALL, "Ready", "Loaded", "serving"),
        ([*ALL, report(Stage.PREPROCESS, ModelState("loading"))], "Ready", "Loaded", "serving"),
        ([*ALL, report(Stage.INFER, FAILED, template="old")], "Ready", "Loaded", "serving"),
        ([*ALL, report(Stage.INFER, FAILED, revision="old")], "Ready", "Loaded", "serving"),
        ([], "Reconciling", "Starting", "waiting for pods: preprocess, infer, postprocess"),
        (
            [*WORKERS, report(Stage.INFER, template="old")],
            "Reconciling",
            "Starting",
            "waiting for pods: infer",
        ),
        ([*WORKERS, report(Stage.INFER, revision="old")], "Reconciling", "Loading", "loading in: infer"),
        (
            [*WORKERS, report(Stage.INFER, ModelState("loading"))],
            "Reconciling",
            "Loading",
            "loading in: infer",
        ),
        (None, "Reconciling", "RedisUnavailable", "the operator cannot reach Redis"),
        ([report(Stage.INFER, FAILED)], "Stalled", "LoadFailed", "infer: config.json is missing"),
        ([*ALL, report(Stage.PREPROCESS, FAILED)], "Ready", "Loaded", "serving"),
        (
            [report(Stage.PREPROCESS, FAILED), report(Stage.PREPROCESS, ModelState("loading"))],
            "Stalled",
            "LoadFailed",
            "preprocess: config.json is missing",
        ),
    ],
)
def test_the_current_pods_reports_decide(reports, phase, reason, message):
    new = derive(reports)
    assert phase_of(new, 1) == (phase, reason)
    assert new["conditions"][0]["message"] == message


def test_a_ready_model_shows_its_commit_and_task():
    new = derive(ALL)
    assert (new["servingRevision"], new["task"]) == (COMMIT, "feature-extraction")
    assert new["resolved"] == {"source": "hf://org/model", "revision": "", "pinned": PINNED.source}


@pytest.mark.parametrize(
    ("pin", "phase"),
    [(Pin(), ("Reconciling", "Resolving")), (Pin(error="not found"), ("Stalled", "SourceFailed"))],
)
def test_an_unresolved_edit_serves_nothing_but_remembers_the_last_pin(pin, phase):
    ready = derive(ALL)
    new = derive(ALL, pin, old=ready, generation=2)
    assert phase_of(new, 2) == phase
    assert new["resolved"] == ready["resolved"]
    assert not new.keys() & {"servingRevision", "task"}


def test_the_task_outlasts_a_restart_of_the_pods():
    assert derive([], old=derive(ALL))["task"] == "feature-extraction"


def test_a_transition_time_moves_only_with_its_condition():
    new = derive(ALL, old=derive([]), now=NOW + timedelta(minutes=1))
    times = [condition["lastTransitionTime"] for condition in new["conditions"]]
    assert times == ["2026-01-01T00:01:00Z", "2026-01-01T00:01:00Z", "2026-01-01T00:00:00Z"]


def test_only_a_change_of_ours_is_written():
    old = derive(ALL)
    stored = old | {"conditions": [{"type": "Audited", "status": "True"}, *reversed(old["conditions"])]}
    assert not status.differs(stored, derive(ALL[::-1], old=stored, now=NOW + timedelta(hours=1)))
    assert status.differs(stored, derive(ALL, old=stored, generation=2))
    assert status.differs({}, old)
