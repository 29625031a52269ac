import logging
import socket

import pytest

from batchyard.local.announcer import GATHER_SECONDS, Announcer
from batchyard.local.controller import LocalController
from batchyard.messages import ModelState, ProcessReport, Stage
from tests.local.declared import model, never_asked, plan, reports_on, settle
from tests.stacks import model_pool


@pytest.fixture
def hear(capsys, caplog):
    """Runs the announcer once, and gives the lines that it wrote, without the requests to try."""
    caplog.set_level(logging.INFO)
    with socket.create_server(("127.0.0.1", 0)) as gateway:
        announcer = Announcer(*gateway.getsockname())

        def hear(entries, reports=None, now=0):
            caplog.clear()
            announcer.announce(entries, reports or reports_on(entries), now)
            printed = [line for line in capsys.readouterr().out.splitlines() if line and "curl" not in line]
            return printed + caplog.messages

        yield hear


def checked(*documents):
    fleet = LocalController(plan(model_pool(), *documents))
    settle(fleet, loaded=False)
    return fleet


def test_a_pinned_model_is_ready_once_loaded_and_another_once_checked(hear):
    entries = checked(model("pinned", pool="shared", pinned=True), model("lazy", pool="shared")).entries
    assert hear(entries, reports_on(entries, loaded=False)) == ["lazy is ready. Try:"]
    assert hear(entries) == ["pinned is ready. Try:"]
    assert hear(entries, never_asked) == []


def test_a_first_load_that_fails_is_told_once_however_often_it_is_tried(hear):
    entries = checked(model("a")).entries

    def failing(_):
        return [ProcessReport(Stage.INFER, "", {entries[0].revision.id: ModelState("failed", "no weights")})]

    assert hear(entries, failing) == ["a cannot be loaded: infer: no weights"]
    assert hear(entries, reports_on(entries, loaded=False)) == hear(entries, failing) == []
    assert hear(entries) == ["a is ready. Try:"]


def test_the_end_of_each_update_is_told(hear):
    fleet = checked(model("a"))
    hear(fleet.entries)
    for revision in "12":
        fleet.follow(plan(model("a", revision=revision)))
        settle(fleet, error="no weights")
        assert hear(fleet.entries) == [
            "a cannot be updated, so the old revision serves on: infer: no weights"
        ]
        assert hear(fleet.entries) == []
    settle(fleet)
    assert hear(fleet.entries) == ["a: the update has taken over"]


def test_many_models_are_counted_and_not_named(hear):
    fleet = checked(
        *(model(f"good{number}", pool="shared") for number in range(100)),
        *(model(f"stray{number}", pool="gone") for number in range(100)),
        *(model(f"lost{number}", pool=f"p{number}") for number in range(100)),
    )
    lines = hear(fleet.entries)
    assert len(lines) == 5
    assert lines[0] == "good0, good1, good2 and 97 more are ready. Try:"
    assert lines[1].startswith("stray0, stray1, stray2 and 97 more cannot be loaded: there is no ModelPool")
    assert lines[4] == "lost2, lost3, lost4 and 95 more failed too: GET /models has the causes"


def test_news_that_trickles_in_is_gathered(hear):
    documents = [model(f"m{number}", pool="shared") for number in range(20)]
    drafts, ready = LocalController(plan(model_pool(), *documents)).entries, checked(*documents).entries
    assert hear(ready[:1] + drafts[1:]) == ["m0 is ready. Try:"]
    assert [hear(ready[:count] + drafts[count:], now=1) for count in range(2, 10)] == [[]] * 8
    assert hear(ready[:10] + drafts[10:], now=GATHER_SECONDS) == ["m1, m2, m3 and 6 more are ready. Try:"]
    assert hear(ready, now=GATHER_SECONDS) == ["m10, m11, m12 and 7 more are ready. Try:"]


def test_the_request_to_try_has_a_key_only_if_the_model_wants_one(capsys):
    entries = checked(model("open", pool="shared"), model("keyed", pool="shared", apiKeysSecret="k")).entries
    with socket.create_server(("127.0.0.1", 0)) as gateway:
        Announcer(*gateway.getsockname()).announce(entries, never_asked, 0)
    requests = [line for line in capsys.readouterr().out.splitlines() if "curl" in line]
    assert ["-H 'Authorization: Bearer YOUR_KEY'" in each for each in requests] == [False, True]
