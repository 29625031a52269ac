"""A candidate in shadow mode gets copies of live requests, and no caller sees its answers."""

import pytest

from tests.rollouts.updates import updating, versioned
from tests.servers import eventually
from tests.stacks import refusal

pytestmark = pytest.mark.slow

ENDLESS = {"minRequests": 1_000_000}


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (versioned(fails=1), "model_error"),
        (versioned(offset=10**6), "(0.0%) agreed"),
        ({"parameters": {"offset": 10**6}}, "(0.0%) agreed"),
        (versioned(crashes=1), "crashed one several times"),
    ],
    ids=["raises", "differs", "other defaults", "crashes"],
)
def test_a_bad_candidate_is_rejected_under_load_and_never_seen(declare, edit, reason):
    model = declare(**versioned())
    model.update("shadow", **edit)
    why, answers = model.load_until_rejected(callers=32)
    assert reason in why and answers.keys() == {model.old}


def test_one_hang_rejects_a_candidate(declare):
    model = declare(**versioned(), timeoutSeconds=2)
    model.update("shadow", ENDLESS, **versioned(hangs=1))
    assert model.echo() == model.old
    eventually(lambda: model.state == "rejected")
    assert "it hung a process" in model.rollout["error"]
    assert eventually(lambda: model.ask(1).status_code == 200)


@pytest.mark.parametrize("callers", [1, 64])
def test_a_good_candidate_is_promoted_under_a_steady_load(declare, callers):
    model = declare(**versioned())
    model.update("shadow", {"minRequests": 100}, **versioned(offset=0))
    model.load_until(lambda: model.revision == model.new, callers=callers)


def test_failed_requests_and_parts_of_long_lists_are_copied(declare):
    model = declare(**versioned(fails=1000))
    model.update("shadow", ENDLESS, **versioned(offset=0))
    numbers = [{"n": each} for each in range(1, 100)]
    assert model.stack.answer(numbers, model.name) == numbers
    assert refusal(model.stack.ask([*numbers, {"n": -1}], model.name))[1] == "invalid_input"
    assert refusal(model.ask(1000))[1] == "model_error"
    model.wait_for_count("serving_requests", 3)
    names = ("requests", "errors", "shared_errors", "serving_errors", "compared", "agreed")
    assert list(map(model.count, names)) == [2, 0, 1, 2, 16, 16]


def test_a_stream_is_copied_and_compared(declare):
    model = declare(**versioned("Counting"))
    model.update("shadow", ENDLESS, **versioned("Counting", fails=2))
    assert [model.stream(n) for n in (1, 2)] == [(model.old, [*range(n, n + 5)], "end") for n in (1, 2)]
    model.wait_for_count("requests", 2)
    assert list(map(model.count, ("errors", "compared", "agreed"))) == [1, 1, 1]


def test_no_caller_waits_for_a_copy_and_those_that_never_run_are_dropped(declare):
    model = declare(**versioned())
    model.update("shadow", ENDLESS, **versioned(offset=0), batching={"maxWaitMilliseconds": 60_000})
    assert {model.echo() for _ in range(40)} == {model.old}
    eventually(lambda: model.count("dropped") >= 20)
    assert (model.count("requests"), model.count("errors")) == (0, 0)


def test_a_candidate_gets_its_evidence_in_a_cache_for_one_revision_without_thrashing_it(tmp_path):
    with updating(tmp_path, cache={"maxMemory": "1536Ki"}) as declare:
        model = declare(**versioned(load_seconds=0.1))
        model.update("shadow", {"minRequests": 18, "promote": "manual"}, **versioned(load_seconds=0.11))
        model.load_until(lambda: model.count("requests") >= 18, callers=2)
        assert model.count("agreed") == model.count("requests")
        model.echo()  # The last load may have been the candidate's.
        assert eventually(lambda: model.stack.info(model.name)["loads"] >= 2)
        assert model.stack.info(model.name)["loads"] <= 8
