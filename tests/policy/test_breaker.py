"""When a circuit breaker opens, for whom, and how it is tried again. The clock is simulated."""

import itertools

import pytest

from batchyard.messages import CrashRecord, FatalCall, Stage, Strike
from batchyard.policy import breaker
from batchyard.policy.breaker import TrialResult
from batchyard.policy.process_activity import CallPace, ProcessActivity, RecordedCall

TIMEOUT = 120


class Revision:
    """Drives one revision's record as gateways do. Each change is applied twice, as a repeated write is."""

    def __init__(self):
        self.record, self.now, self._attempts = CrashRecord(), 1000.0, itertools.count()

    def _apply(self, change):
        self.record = change(self.record)
        assert change(self.record) == self.record

    def die(self, input, key="", stage=Stage.INFER, trial="", quarantined=False, left=False, **facts):
        """Record a death at which `input` was first. It is a kill, unless `facts` say otherwise."""
        call = FatalCall(str(next(self._attempts)), "revision", stage, "it died", **facts)
        points = breaker.points_for(call, is_quarantined=quarantined)
        strike = Strike(call, key, input, points, call.is_certain or left)
        self._apply(
            lambda record: breaker.record_strike(
                record, self.now, strike=strike, is_trial=bool(trial), timeout=TIMEOUT
            )
        )

    def hang(self, input, **facts):
        self.die(input, is_hang=True, is_certain=True, **facts)

    def settle(self, input, is_answered):
        self._apply(
            lambda record: breaker.settle_input(record, self.now, input=input, is_answered=is_answered)
        )

    def poison(self, input, **facts):
        for _ in range(3):
            self.die(input, **facts)
        self.settle(input, is_answered=False)

    def cut_off(self, key=""):
        for input in "ab":
            self.hang(f"{key}{input}{self.now}", key=key)

    def begin_trial(self, trial, key=""):
        self._apply(lambda record: breaker.begin_trial(record, key, trial, TIMEOUT, self.now))
        return {each.trial for each in breaker.blocking(self.record, key, self.now)} == {trial}

    def end_trial(self, trial, result):
        self._apply(lambda record: breaker.end_trial(record, trial, result, self.now))

    @property
    def waits(self):
        """The `retry_after` of each open breaker, by key."""
        return {each.key: each.shown_at(self.now).retry_after for each in self.record.open_breakers(self.now)}


@pytest.fixture
def model():
    return Revision()


@pytest.mark.parametrize("is_certain", [False, True])
def test_one_bad_item_opens_nothing_however_often_it_is_replayed(model, is_certain):
    model.die("good", is_batch=True, is_certain=is_certain)
    for _ in range(3):
        model.poison("bad", is_certain=is_certain)
    assert model.waits == {}


@pytest.mark.parametrize("first", ["good", "bad"])
def test_one_item_that_hangs_its_batch_and_then_hangs_alone_opens_nothing(model, first):
    model.hang(first, is_batch=True)
    model.hang("bad", quarantined=True)
    assert model.waits == {}
    model.hang("another", quarantined=True)
    assert model.waits == {"": 60}


def test_a_caller_who_sends_bad_items_one_after_another_opens_it_at_the_fifth_crash(model):
    model.poison("a")
    model.die("b")
    assert model.waits == {}
    model.die("b")
    assert model.waits == {"": 60}


@pytest.mark.parametrize("is_certain", [False, True])
def test_bad_items_with_pauses_between_them_open_it_only_at_the_third(model, is_certain):
    for input in "abc":
        model.now += breaker.PAUSE_SECONDS + 1
        assert model.waits == {}
        model.poison(input, is_certain=is_certain)
    assert model.waits == {"": 60}


@pytest.mark.parametrize(("restart_seconds", "inputs"), [(1, "abcd"), (90, "abcdef")])
def test_bad_items_whose_callers_leave_open_it_however_slow_a_restart_is(model, restart_seconds, inputs):
    for input in inputs:
        model.now += restart_seconds
        assert model.waits == {}
        model.die(input, is_batch=True)
        model.settle(input, is_answered=False)
    assert model.waits == {"": 60}


def test_the_second_hang_opens_it_although_each_lasts_the_whole_timeout(model):
    model.hang("a")
    model.now += TIMEOUT + 30
    model.hang("b", is_batch=True)
    assert model.waits == {"": 60}


def test_kills_from_outside_open_nothing_even_in_many_replicas_at_once(model):
    for turn in range(20):
        for replica in range(8):
            model.die(f"{turn}/{replica}")
        for replica in range(8):
            model.settle(f"{turn}/{replica}", is_answered=True)
    model.poison("bad")
    assert model.waits == {}


def test_a_kill_from_outside_beside_one_bad_item_opens_nothing(model):
    model.die("good", is_batch=True, is_certain=True)
    model.poison("bad", is_certain=True)
    model.die("killed")
    assert model.waits == {}


def test_a_model_that_faults_at_random_is_cut_off_although_every_replay_is_answered(model):
    for input in "abcd":
        model.die(input, is_certain=True)
        model.settle(input, is_answered=True)
        model.now += 30
    assert model.waits == {"": 30}


def test_bad_items_that_are_far_apart_or_in_different_stages_do_not_add_up(model):
    for turn in range(5):
        for stage in Stage:
            model.poison(f"{turn}{stage}", stage=stage)
        model.now += breaker.QUIET_SECONDS
    assert model.waits == {}


def test_only_the_key_with_the_bad_items_is_cut_off_whoever_shared_its_batches(model):
    model.die("good", key="innocent", is_batch=True, is_certain=True)
    model.die("killed", key="unlucky")
    model.poison("a", key="guilty")
    model.die("b", key="guilty")
    assert model.waits == {"guilty": 60}
    assert breaker.blocking(model.record, "innocent", model.now) == []


def test_the_third_key_with_bad_items_cuts_off_every_caller(model):
    model.cut_off("a"), model.cut_off("b")
    assert model.waits.keys() == {"a", "b"}
    model.cut_off("c")
    assert model.waits.keys() == {"a", "b", ""}


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_model_that_crashes_for_every_key_is_cut_off_as_soon_as_one_key_would_be(model, is_batch):
    for key in "abcd":
        model.die(key, key=key, is_certain=True, is_batch=is_batch)
    assert model.waits == {"": 60}


def test_one_trial_is_admitted_after_each_back_off_which_doubles_to_a_cap(model):
    model.cut_off()
    for number, seconds in enumerate([60, 120, 240, 480, 600, 600]):
        assert model.waits == {"": seconds}
        model.now += seconds - 1
        assert not model.begin_trial("early")
        model.now += 1
        assert (model.begin_trial(f"trial {number}"), model.begin_trial("rival")) == (True, False)
        model.die("x", trial=f"trial {number}")
        model.end_trial(f"trial {number}", TrialResult.LOST)


def test_a_trial_without_a_result_neither_closes_the_breaker_nor_keeps_it_open_for_good(model):
    model.cut_off()
    model.now += 60
    assert model.begin_trial("invalid")
    model.end_trial("invalid", TrialResult.HARMLESS)
    assert model.begin_trial("of a gateway that died")
    model.now += TIMEOUT + breaker.TRIAL_GRACE_SECONDS
    assert model.begin_trial("lost")
    model.end_trial("lost", TrialResult.LOST)
    for seconds in (60, 2, 4, 8, 16, 32, 60, 60):
        assert model.waits == {"": seconds}
        model.now += seconds
        trial = f"left at {model.now}"
        assert model.begin_trial(trial)
        model.end_trial(trial, TrialResult.ABANDONED)
    model.hang("x", trial="left at first", left=True)
    assert model.waits == {"": 120}
    model.now += 120 + breaker.IDLE_SECONDS
    assert model.waits == {} and model.record.expires_at <= model.now


@pytest.mark.parametrize(("pause", "waits"), [(0, {"a": 120}), (breaker.PROBATION_SECONDS, {})])
@pytest.mark.parametrize("key", ["", "a"])
def test_one_bad_item_soon_after_a_good_trial_opens_it_again_but_a_kill_does_not(model, key, pause, waits):
    model.cut_off(key)
    model.now += 60
    assert model.begin_trial("trial", "a")
    model.end_trial("trial", TrialResult.ANSWERED)
    model.die("killed", key="a")
    model.settle("killed", is_answered=True)
    assert model.waits == {}
    model.now += pause
    model.die("bad", key="a", is_certain=True)
    assert model.waits == waits


def test_a_death_counts_against_a_revision_only_if_no_other_was_running():
    def found(*revisions, loads=(), crashed=True):
        calls = [
            RecordedCall(at, id, f"item {at}", 1, TIMEOUT, CallPace()) for at, id in enumerate(revisions)
        ]
        activity = ProcessActivity("process", calls=calls, loads=list(loads))
        call = breaker.fatal_call(Stage.INFER, activity, "why", None, crashed=crashed)
        return call and (call.revision, call.is_batch, call.is_certain)

    assert found() is found("a", "b") is None
    assert found("base:1") is None  # A batch of several fine-tunes counts against none of them.
    assert (found("a"), found("a+", "a")) == (("a", False, True), ("a", True, True))
    assert found("a", loads="b") == found("a", crashed=False) == ("a", False, False)
