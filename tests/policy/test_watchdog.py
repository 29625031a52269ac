"""What counts as a hang, as stuck and as an item's fault."""

import pytest
from msgspec.structs import replace

from batchyard.messages import Blame
from batchyard.policy.poison import AttemptHistory
from batchyard.policy.watchdog import (
    CallPace,
    HangDetector,
    ModelCall,
    ProcessActivity,
    activity_after_crash,
    assign_blame,
)

QUICK = CallPace(0.1, 32)
IDLE = ProcessActivity("process", started=True)


def call(pace=QUICK, count=1, number=0):
    return ModelCall(number, "revision", f"item-{number}", count, 120, pace)


def watched(notes, seconds, *, frozen=False, beating=False, looking=False):
    watch = HangDetector(notes)
    for tick in range(seconds + 1):
        watch.observe(replace(notes, beats=tick * beating, looks=tick * looking), 1, frozen=frozen)
    return watch


@pytest.mark.parametrize(
    ("running", "in_the_way", "alone"),
    [
        (call(), 30, 120),
        (call(CallPace()), 120, 120),
        (call(CallPace(20, 1)), 80, 120),
        (call(CallPace(2, 1), count=32), 120, 120),
        (call(CallPace(100, 1)), 200, 200),
    ],
)
def test_a_call_is_cut_early_only_if_it_is_unusual_and_in_the_way(running, in_the_way, alone):
    assert (running.time_limit(others_wait=True), running.time_limit(others_wait=False)) == (
        in_the_way,
        alone,
    )


def test_a_first_call_that_was_cut_gets_twice_as_long_and_a_later_one_keeps_its_pace():
    for pace, limit in ((CallPace(), 240), (QUICK, 30)):
        hung = call(pace)
        heir = activity_after_crash(replace(IDLE, calls=[hung]), "next", "hung", hung, 0)
        assert call(heir.paces["revision"]).time_limit(others_wait=True) == limit


def test_a_compilation_excuses_only_first_calls_and_a_slow_call_fades():
    now = 1e9
    pace = call(call(CallPace()).pace_after(50, now)).pace_after(0.1, now)
    assert call(pace).time_limit(others_wait=True) == 30
    assert replace(call(pace), is_first=True).time_limit(others_wait=True) == 120
    pace = call(pace).pace_after(25, now)
    limits = [
        call(call(pace).pace_after(0.1, now + later)).time_limit(others_wait=True) for later in (0, 600, 1200)
    ]
    assert limits == [100, 50, 30]


def test_time_spent_frozen_makes_a_process_stuck_and_no_call_overdue():
    busy = replace(IDLE, calls=[call()])
    awake, frozen = watched(busy, 40), watched(busy, 40, frozen=True)
    assert (awake.hung_call(others_wait=True), awake.stuck_seconds < 2) == (call(), True)
    assert (frozen.hung_call(others_wait=True), frozen.stuck_seconds > 30) == (None, True)


@pytest.mark.parametrize(
    ("notes", "signs", "is_stuck"),
    [
        (IDLE, {"beating": True}, False),
        (IDLE, {}, True),
        (replace(IDLE, has_work=True), {"beating": True}, True),
        (replace(IDLE, has_work=True), {"beating": True, "looking": True}, False),
        (replace(IDLE, loads=["revision"]), {}, False),
        (replace(IDLE, started=False), {}, False),
    ],
)
def test_a_loop_is_stuck_when_it_leaves_work_waiting_or_its_heartbeat_stops(notes, signs, is_stuck):
    assert (watched(notes, 60, **signs).stuck_seconds >= 30) == is_stuck


def test_an_item_is_blamed_only_when_nothing_else_was_running():
    one, other = call(), call(number=1)
    assert assign_blame(replace(IDLE, calls=[one]), "died") == ("died", Blame.NONE, ("item-0", Blame.KILLED))
    assert assign_blame(replace(IDLE, calls=[one, other]), "hung", other).culprit == ("item-1", Blame.HUNG)
    for doing in ({"calls": [one, other]}, {"calls": [call(count=2)]}, {"calls": [one], "loads": ["r"]}, {}):
        assert assign_blame(replace(IDLE, **doing), "died") == ("died", Blame.SUSPECT, None)


def test_a_load_is_refused_after_three_deaths_for_ever_longer():
    notes, waits = IDLE, []
    for _ in range(5):
        notes = activity_after_crash(replace(notes, loads=["revision"]), "next", "it died", None, now=0)
        waits.append(sum(bool(notes.crashes["revision"].backoff_reason(second)) for second in range(1000)))
    assert waits == [0, 0, 30, 60, 120]


@pytest.mark.parametrize(
    ("blames", "fails"),
    [
        ([Blame.NONE] * 50, False),
        ([Blame.SUSPECT] * 5 + [Blame.KILLED], False),
        ([Blame.KILLED, Blame.NONE, Blame.KILLED], False),
        ([Blame.KILLED] * 3, True),
        ([Blame.SUSPECT, Blame.KILLED, Blame.KILLED], True),
        ([Blame.SUSPECT, Blame.HUNG], True),
        ([Blame.SUSPECT] * 10, True),
    ],
)
def test_an_item_fails_only_when_it_keeps_being_the_cause(blames, fails):
    history = AttemptHistory()
    *earlier, last = (history.record("why", blame) for blame in blames)
    assert (any(earlier), last is not None) == (False, fails)
