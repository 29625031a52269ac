"""How long the supervisor lets each step of a stream run before it counts as hung."""

import time
from types import SimpleNamespace

import pytest

from batchyard.policy.watchdog import ProcessActivity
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
