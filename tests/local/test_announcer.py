"""Tests what `batchyard serve` prints as models become ready or fail."""

import logging
import socket

import pytest

from batchyard.local.announcer import MIN_INTERVAL_SECONDS, Announcer
from batchyard.local.controller import LocalController
from batchyard.local.rollout_log import RolloutLog
from batchyard.messages import ModelState, ProcessReport, RolloutCounts, RolloutEvidence, Stage
from tests.local.declared import model, never_asked, plan, reports_on, settle
from tests.stacks import model_pool


@pytest.fixture
def announce(capsys, caplog):
    """Return a function that runs the announcer once and returns its lines, without the curl examples."""
    caplog.set_level(logging.INFO)
    with socket.create_server(("127.0.0.1", 0)) as gateway:
        announcer = Announcer(*gateway.getsockname())

        def announce(entries, reports=None, now=0):
            caplog.clear()
            announcer.announce(entries, reports or reports_on(entries), now)
            printed = [line for line in capsys.readouterr().out.splitlines() if line and "curl" not in line]
            return printed + caplog.messages

        yield announce


def checked(*documents):
    controller = LocalController(plan(model_pool(), *documents))
    settle(controller, loaded=False)
    return controller


def test_a_pinned_model_is_ready_once_loaded_and_another_once_checked(announce):
    entries = checked(model("pinned", pool="shared", pinned=True), model("lazy", pool="shared")).entries
    assert announce(entries, reports_on(entries, loaded=False)) == ["lazy is ready. Try:"]
    assert announce(entries) == ["pinned is ready. Try:"]
    assert announce(entries, never_asked) == []


def test_a_first_load_that_fails_is_announced_once_however_often_it_is_tried(announce):
    entries = checked(model("a")).entries

    def failing(_):
        return [ProcessReport(Stage.INFER, "", {entries[0].revision.id: ModelState("failed", "no weights")})]

    assert announce(entries, failing) == ["a cannot be loaded: infer: no weights"]
    assert announce(entries, reports_on(entries, loaded=False)) == announce(entries, failing) == []
    assert announce(entries) == ["a is ready. Try:"]


def test_the_end_of_each_update_is_announced(announce):
    controller = checked(model("a"))
    announce(controller.entries)
    for revision in "12":
        controller.set_plan(plan(model("a", revision=revision)))
        settle(controller, error="no weights")
        assert announce(controller.entries) == [
            "a cannot be updated, so the old revision serves on: infer: no weights"
        ]
        assert announce(controller.entries) == []
    settle(controller)
    assert announce(controller.entries) == ["a: the update has taken over"]


def test_many_models_are_counted_and_not_named(announce):
    controller = checked(
        *(model(f"good{number}", pool="shared") for number in range(100)),
        *(model(f"stray{number}", pool="gone") for number in range(100)),
        *(model(f"lost{number}", pool=f"p{number}") for number in range(100)),
    )
    lines = announce(controller.entries)
    assert len(lines) == 5
    assert lines[0] == "good0, good1, good2 and 97 more are ready. Try:"
    assert lines[1].startswith("stray0, stray1, stray2 and 97 more cannot be loaded: there is no ModelPool")
    assert lines[4] == "lost2, lost3, lost4 and 95 more failed too: GET /models has the causes"


def test_models_that_become_ready_one_by_one_are_announced_together(announce):
    documents = [model(f"m{number}", pool="shared") for number in range(20)]
    drafts, ready = LocalController(plan(model_pool(), *documents)).entries, checked(*documents).entries
    assert announce(ready[:1] + drafts[1:]) == ["m0 is ready. Try:"]
    assert [announce(ready[:count] + drafts[count:], now=1) for count in range(2, 10)] == [[]] * 8
    assert announce(ready[:10] + drafts[10:], now=MIN_INTERVAL_SECONDS) == [
        "m1, m2, m3 and 6 more are ready. Try:"
    ]
    assert announce(ready, now=MIN_INTERVAL_SECONDS) == ["m10, m11, m12 and 7 more are ready. Try:"]


def test_the_request_to_try_has_a_key_only_if_the_model_wants_one(capsys):
    entries = checked(model("open", pool="shared"), model("keyed", pool="shared", apiKeysSecret="k")).entries
    with socket.create_server(("127.0.0.1", 0)) as gateway:
        Announcer(*gateway.getsockname()).announce(entries, never_asked, 0)
    requests = [line for line in capsys.readouterr().out.splitlines() if "curl" in line]
    assert ["-H 'Authorization: Bearer YOUR_KEY'" in each for each in requests] == [False, True]


def test_an_edit_of_the_parameters_is_announced_when_it_has_passed(announce):
    controller = checked(model("a"))
    announce(controller.entries)
    controller.set_plan(plan(model("a", parameters={"top_k": 1})))
    assert announce(controller.entries) == []
    settle(controller)
    assert announce(controller.entries) == ["a: the update has taken over"]


def test_a_rollout_is_logged_when_it_starts_and_when_it_needs_approval(caplog):
    caplog.set_level(logging.INFO)
    controller, rollout_log = checked(model("a")), RolloutLog()
    controller.set_plan(plan(model("a", revision="2", rollout={"mode": "canary", "promote": "manual"})))
    settle(controller)
    candidate = controller.entries[0].candidate
    for requests in (0, 50, 100, 200):
        rollout_log.update(controller.entries, {candidate.id: RolloutEvidence(RolloutCounts(requests))})
    started, passed = caplog.messages
    assert started.startswith(f"a: revision {candidate.name} is in canary mode at 10%")
    assert "waiting for manual promotion" in passed
