import time
from types import SimpleNamespace

import pytest

from batchyard.policy.watchdog import ProcessActivity
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.stage.supervisor.state_file import CrashStateFile

JOBS = [SimpleNamespace(revision="r", item="a", timeout=40)]


@pytest.fixture
def call(monkeypatch):
    """Logs a call of so many seconds, and returns how many it was allowed while others waited."""
    slate, clock = CrashStateFile("logbook-test"), SimpleNamespace(now=0)
    logbook = ActivityRecorder(slate, ProcessActivity("p"))
    times = SimpleNamespace(monotonic=lambda: clock.now, time=time.time)
    monkeypatch.setattr("batchyard.stage.supervisor.activity.time", times)

    def call(seconds, goes_on=False):
        with logbook.calling(JOBS, goes_on=goes_on):
            clock.now += seconds
            return slate.read().calls[0].time_limit(others_wait=True)

    yield call
    slate.remove()


def test_quick_later_steps_do_not_make_a_slow_first_step_look_hung(call):
    for _ in range(3):
        assert call(12) > 12
        for _ in range(5):
            call(0.01, goes_on=True)


def test_streams_of_one_step_do_not_make_a_second_step_look_hung(call):
    for _ in range(3):
        call(12)
        call(0, goes_on=True)  # it is closed
    assert call(12, goes_on=True) > 12


def test_a_step_of_a_quick_stream_gets_a_quarter_of_the_timeout(call):
    for goes_on in (False, True, True):
        call(0.01, goes_on)
    assert call(0.01, goes_on=True) == 10
