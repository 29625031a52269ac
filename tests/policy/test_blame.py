"""Whether a call or a load is blamed when both were running at a death, and how the two are told apart."""

import pytest
from msgspec.structs import replace

from batchyard.messages import Blame
from batchyard.policy.blame import (
    CULPRIT_SECONDS,
    HeldBack,
    activity_after_crash,
    assign_blame,
    held_back_for,
)
from batchyard.policy.process_activity import CLOSE_STRIKES, CallPace, ProcessActivity, RecordedCall

IDLE = ProcessActivity("process", started=True)


def call(revision):
    return RecordedCall(0, revision, f"item of {revision}", 1, 120, CallPace(0.1, 32))


def die(activity, calls=(), loads=(), now=0, **facts):
    """Return the culprit of a death during these calls and loads, and what the next process inherits."""
    dead = replace(activity, calls=list(map(call, calls)), loads=list(loads), **facts)
    return assign_blame(dead, "died", None, now).culprit, activity_after_crash(
        dead, "next", "died", None, now
    )


def is_refused(activity, revision):
    return revision in activity.crashes and bool(activity.crashes[revision].backoff_reason(0))


def test_a_load_is_never_refused_for_deaths_at_which_one_other_model_was_running():
    activity, holds = IDLE, []
    for _ in range(20):
        culprit, activity = die(activity, ["killer"], ["slow"])
        holds.append(held_back_for("slow", activity, 0))
        assert (culprit, is_refused(activity, "slow")) == (None, False)
    assert holds == [HeldBack(quarantined_items={"killer"})] + [HeldBack(all_items={"killer"})] * 19


def test_a_known_culprit_is_blamed_beside_a_load_which_it_may_interrupt_only_three_times():
    _, activity = die(IDLE, ["killer"])
    holds = []
    for _ in range(3):
        culprit, activity = die(activity, ["killer"], ["slow"])
        holds.append(held_back_for("slow", activity, 0))
        assert (culprit, activity.crashes) == (("item of killer", Blame.CRASHED), {})
    assert holds == [HeldBack(), HeldBack(), HeldBack(all_items={"killer"})]
    assert die(activity, ["killer"], ["slow"], now=CULPRIT_SECONDS)[0] is None
    assert die(activity, ["good"], ["slow"])[0] is None


def test_a_call_that_raised_a_fatal_error_is_the_culprit_whatever_was_loading():
    culprit, activity = die(IDLE, ["killer"], ["slow"], fatal_error="unsound")
    assert (culprit, activity.crashes) == (("item of killer", Blame.CRASHED), {})


@pytest.mark.parametrize(("busy", "deaths"), [([], 3), (["a"], 3), (list("abcdefgh"), 4)])
def test_a_load_that_crashes_is_found_beside_busy_models_and_none_of_them_is_blamed(busy, deaths):
    activity = IDLE
    for death in range(deaths):
        assert not is_refused(activity, "killer")
        running = [each for each in busy if each not in held_back_for("killer", activity, 0).all_items]
        culprit, activity = die(activity, running[death : death + 1] or running, ["killer"])
        assert culprit is None
    assert is_refused(activity, "killer")
    assert held_back_for("killer", activity, 0) == HeldBack()  # Its retries make no one wait.


def test_two_loads_that_ran_at_a_death_are_both_only_suspects():
    activity = IDLE
    for _ in range(5):
        _, activity = die(activity, loads=["slow", "killer"])
    assert not is_refused(activity, "slow") and not is_refused(activity, "killer")
    assert activity.interruptions["killer"].revisions == {"slow"}


@pytest.mark.parametrize("beside", [{"loads": ["slow"]}, {"closes": {"old": "old"}}, {}])
def test_a_hung_call_is_the_culprit_unless_something_beside_it_may_be_holding_the_gil(beside):
    hung = call("hung")
    activity = replace(IDLE, calls=[hung] if beside else [hung, call("other")], **beside)
    assert assign_blame(activity, "hung", hung).culprit == ("item of hung", Blame.HUNG)
    assert assign_blame(replace(activity, is_gil_held=True), "hung", hung) == ("hung", Blame.SUSPECT, None)


def test_a_crash_during_a_close_is_not_blamed_on_the_item_beside_it_nor_at_once_on_the_close():
    culprit, activity = die(IDLE, ["good"], closes={"id": "name"})
    assert (culprit, activity.close_strikes["id"] < CLOSE_STRIKES) == (None, True)
    assert die(activity, ["good"], closes={"id": "name"})[1].close_strikes == {"id": CLOSE_STRIKES}
    assert die(IDLE, closes={"id": "name"})[1].close_strikes == {"id": CLOSE_STRIKES}


def test_a_forgotten_revision_leaves_no_record():
    _, activity = die(IDLE, ["gone+"])
    _, activity = die(activity, ["kept"], ["gone"], closes={"gone": "gone"})
    activity.forget({"gone"})
    assert activity == ProcessActivity("next", last_death="died", paces={"kept": CallPace(0.1, 32)})
