"""How long the supervisor lets each step of a stream run before it counts as hung."""

import time
from types import SimpleNamespace

import pytest

from batchyard.messages import SharedBase
from batchyard.policy.process_activity import ProcessActivity
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.stage.supervisor.state_file import CrashStateFile

JOBS = [SimpleNamespace(revision_id="r", item_id="a", timeout=40)]


@pytest.fixture
def call(monkeypatch):
    """A function that records a call of the given length, and returns its time limit while others wait."""
    state_file, clock = CrashStateFile("activity-test"), SimpleNamespace(now=0)
    recorder = ActivityRecorder(state_file, ProcessActivity("p"))
    times = SimpleNamespace(monotonic=lambda: clock.now, time=time.time)
    monkeypatch.setattr("batchyard.stage.supervisor.activity.time", times)

    def call(seconds, is_later_step=False):
        with recorder.calling(JOBS, is_later_step=is_later_step):
            clock.now += seconds
            return state_file.read().calls[0].time_limit(others_wait=True)

    yield call
    state_file.remove()


def test_quick_later_steps_do_not_make_a_slow_first_step_look_hung(call):
    for _ in range(3):
        assert call(12) > 12
        for _ in range(5):
            call(0.01, is_later_step=True)


def test_streams_of_one_step_do_not_make_a_second_step_look_hung(call):
    for _ in range(3):
        call(12)
        call(0, is_later_step=True)  # This call closes the generator.
    assert call(12, is_later_step=True) > 12


def test_a_step_of_a_quick_stream_gets_a_quarter_of_the_timeout(call):
    for is_later_step in (False, True, True):
        call(0.01, is_later_step)
    assert call(0.01, is_later_step=True) == 10


def test_the_load_of_a_base_and_a_call_on_several_fine_tunes_are_recorded_under_the_base():
    state_file, base = CrashStateFile("activity-test"), SharedBase("b", "")
    recorder = ActivityRecorder(state_file, ProcessActivity("p"))
    sibling = SimpleNamespace(revision_id="s", item_id="b", timeout=40)
    with recorder.calling(JOBS * 2, base=base), recorder.calling([*JOBS, sibling], base=base):
        assert [each.revision_id for each in state_file.read().calls] == ["r", "base:b"]
    with recorder.loading_as("r", "base:b"):
        assert state_file.read().loads == ["base:b"]
        recorder.abandon_load(SimpleNamespace(id="r"), "it hung", 60)
        assert (state_file.read().loads, recorder.load_backoff_reason("base:b")) == ([], "it hung")
    state_file.remove()
