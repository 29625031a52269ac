"""What counts as a hung call or a stuck process, and which item is blamed for a death."""

import pytest
from msgspec.structs import replace

from batchyard.messages import Blame
from batchyard.policy.blame import activity_after_crash, assign_blame
from batchyard.policy.process_activity import CallPace, ProcessActivity, RecordedCall
from batchyard.policy.watchdog import HangDetector

QUICK = CallPace(0.1, 32)
IDLE = ProcessActivity("process", started=True)


def call(pace=QUICK, count=1, number=0):
    return RecordedCall(number, "revision", f"item-{number}", count, 120, pace)


def detector_after(activity, seconds, *, frozen=False, beating=False, looking=False):
    """Return a detector that has observed this activity once a second for `seconds`."""
    detector = HangDetector(activity)
    for tick in range(seconds + 1):
        detector.observe(
            replace(activity, heartbeats=tick * beating, loop_passes=tick * looking), 1, frozen=frozen
        )
    return detector


@pytest.mark.parametrize(
    ("running", "with_others_waiting", "alone"),
    [
        (call(), 30, 120),
        (call(CallPace()), 120, 120),
        (call(CallPace(20, 1)), 80, 120),
        (call(CallPace(2, 1), count=32), 120, 120),
        (call(CallPace(100, 1)), 200, 200),
    ],
)
def test_a_call_is_killed_early_only_if_it_is_unusually_slow_and_others_wait(
    running, with_others_waiting, alone
):
    assert (running.time_limit(others_wait=True), running.time_limit(others_wait=False)) == (
        with_others_waiting,
        alone,
    )


def test_a_first_call_that_was_killed_gets_twice_as_long_and_a_later_one_keeps_its_pace():
    for pace, limit in ((CallPace(), 240), (QUICK, 30)):
        hung = call(pace)
        successor = activity_after_crash(replace(IDLE, calls=[hung]), "next", "hung", hung, 0)
        assert call(successor.paces["revision"]).time_limit(others_wait=True) == limit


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


def test_time_spent_frozen_makes_a_process_stuck_and_no_call_hung():
    busy = replace(IDLE, calls=[call()])
    awake, frozen = detector_after(busy, 40), detector_after(busy, 40, frozen=True)
    assert (awake.hung_call(others_wait=True), awake.stuck_seconds < 2) == (call(), True)
    assert (frozen.hung_call(others_wait=True), frozen.stuck_seconds > 30) == (None, True)


@pytest.mark.parametrize(
    ("activity", "signs", "is_stuck"),
    [
        (IDLE, {"beating": True}, False),
        (IDLE, {}, True),
        (replace(IDLE, has_work=True), {"beating": True}, True),
        (replace(IDLE, has_work=True), {"beating": True, "looking": True}, False),
        (replace(IDLE, loads=["revision"]), {}, False),
        (replace(IDLE, started=False), {}, False),
    ],
)
def test_a_loop_is_stuck_when_it_leaves_work_waiting_or_its_heartbeat_stops(activity, signs, is_stuck):
    assert (detector_after(activity, 60, **signs).stuck_seconds >= 30) == is_stuck


def test_an_item_is_blamed_only_when_nothing_else_was_running():
    one, other = call(), call(number=1)
    assert assign_blame(replace(IDLE, calls=[one]), "died") == ("died", Blame.NONE, ("item-0", Blame.CRASHED))
    assert assign_blame(replace(IDLE, calls=[one, other]), "hung", other).culprit == ("item-1", Blame.HUNG)
    for doing in ({"calls": [one, other]}, {"calls": [call(count=2)]}, {"calls": [one], "loads": ["r"]}, {}):
        assert assign_blame(replace(IDLE, **doing), "died") == ("died", Blame.SUSPECT, None)


def test_a_load_is_refused_after_three_deaths_for_ever_longer():
    activity, waits = IDLE, []
    for _ in range(5):
        activity = activity_after_crash(replace(activity, loads=["revision"]), "next", "it died", None, now=0)
        waits.append(sum(bool(activity.crashes["revision"].backoff_reason(second)) for second in range(1000)))
    assert waits == [0, 0, 30, 60, 120]


def test_a_first_call_that_always_hangs_stalls_its_neighbours_for_its_whole_limit_only_twice():
    activity, limits = IDLE, []
    for _ in range(8):
        hung = call(activity.paces.get("revision", CallPace()))
        limits.append([hung.time_limit(others_wait=True, blocks_neighbours=each) for each in (True, False)])
        activity = activity_after_crash(replace(activity, calls=[hung]), "next", "hung", hung, 0)
    blocking, harmless = zip(*limits, strict=True)
    assert blocking == (120, 240, 30, 30, 30, 30, 30, 30)
    assert harmless == (120, 240, 480, 960, 1920, 3600, 3600, 3600)


@pytest.mark.parametrize(
    ("pace", "facts", "looking", "limit"),
    [
        (QUICK, {"calls": [call(), call(number=1)]}, True, 120),
        (QUICK, {"calls": [call(), call(number=1)], "starved": ["revision"]}, True, 30),
        (QUICK, {"calls": [call()]}, True, 30),
        (CallPace(overruns=2), {"starved": ["revision"]}, True, 480),
        (CallPace(overruns=2), {"starved": ["other"]}, True, 30),
        (CallPace(overruns=2), {}, False, 30),
        (CallPace(overruns=2), {"has_several_models": False}, False, 480),
    ],
)
def test_a_call_keeps_its_whole_limit_while_it_is_in_no_ones_way(pace, facts, looking, limit):
    activity = replace(IDLE, **{"has_several_models": True} | facts)
    assert detector_after(activity, 10, beating=True, looking=looking).limit_of(call(pace), True) == limit


def test_the_call_of_a_deleted_model_is_cut_short_only_if_there_is_other_work():
    detector = detector_after(replace(IDLE, calls=[first := call(CallPace())]), 6)
    assert detector.slow_revisions() == {"revision"}
    assert detector.hung_call(others_wait=True, deleted={"revision"}) == first
    assert detector.hung_call(others_wait=False, deleted={"revision"}) is None
    assert detector.hung_call(others_wait=True) is None


def test_the_supervisor_ends_a_load_or_a_close_only_if_it_holds_the_gil():
    loading, closing = replace(IDLE, loads=["r"], has_several_models=True), replace(IDLE, closes={"r": "m"})
    assert [detector_after(loading, seconds).is_load_hung(600) for seconds in (110, 130)] == [False, True]
    assert [detector_after(closing, seconds).is_close_hung(10) for seconds in (8, 12)] == [False, True]
    assert detector_after(loading, 6).is_load_hung(600, deleted={"r"})
    assert not detector_after(replace(loading, has_several_models=False), 500).is_load_hung(600)
    assert not detector_after(loading, 1000, beating=True).is_load_hung(600)
    assert not detector_after(loading, 1000, frozen=True).is_load_hung(600)
    assert not detector_after(closing, 1000, beating=True).is_close_hung(10)


def test_a_close_is_not_ended_for_a_pause_that_a_call_or_a_load_may_have_caused():
    closing = replace(IDLE, closes={"r": "m"})
    assert not detector_after(replace(closing, loads=["other"]), 60).is_close_hung(10)
    detector = detector_after(replace(closing, calls=[call()]), 60)
    detector.observe(closing, 1, frozen=False)  # The call has ended, and the heartbeat is about to run.
    assert not detector.is_close_hung(10)
