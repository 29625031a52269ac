import pytest

from batchyard.messages import ModelState, Queue, Report, Stage, Ticket, Waiting
from batchyard.policy.replicas import Stance, Warmth, stance, warmth


def replica(process, place="here", **states):
    return Report(Stage.INFER, "", {id: ModelState(state) for id, state in states.items()}, place, process)


def stances(reports, waited=0.0, revision="a"):
    waiting = Waiting(Queue("here", revision, "x"), 1, Ticket("", 1), 100 - waited, 200)
    return [stance(waiting, report.process, reports, 100) for report in reports]


@pytest.mark.parametrize(
    ("state", "waited", "expected"),
    [
        ("loaded", 0.1, Stance.LEAVE),
        ("loaded", 2, Stance.HELP),
        ("loading", 20, Stance.LEAVE),
        ("failed", 2, Stance.LOAD),
    ],
)
def test_a_model_is_left_to_its_holder_until_that_is_behind(state, waited, expected):
    assert stances([replica("ours"), replica("theirs", a=state)], waited)[0] is expected


def test_a_holder_that_cannot_read_the_queue_does_not_count():
    assert stances([replica("ours"), replica("theirs", "there", a="loaded")])[0] is Stance.LOAD


def test_one_replica_loads_a_cold_model_and_the_emptiest_goes_first():
    equals = [replica(name) for name in ("4fe1c2", "a07b99", "31d5e8")]
    chosen = [stances(equals, revision=str(number)) for number in range(40)]
    assert {each.count(Stance.LOAD) for each in chosen} == {1}
    assert {each.index(Stance.LOAD) for each in chosen} == {0, 1, 2}
    assert stances([replica("full", b="loaded"), replica("empty")]) == [Stance.LEAVE, Stance.LOAD]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (ModelState("loaded", loads=1), ModelState("loaded"), Warmth.WARM),
        (ModelState("loading"), ModelState("failed", "broken"), Warmth.COLD),
        (ModelState("failed", "broken"), ModelState("loaded"), Warmth.COLD),
        (ModelState("failed", "broken"), ModelState("loading"), Warmth.COLD),
        (ModelState("failed", "broken"), ModelState("failed", "broken"), Warmth.NO_WORSE),
    ],
)
def test_a_new_process_must_load_each_pinned_model_that_another_holds(ours, theirs, expected):
    colleague = Report(Stage.INFER, "", {"pinned": theirs, "other": ModelState("loaded")})
    assert warmth(["pinned"], {"pinned": ours}, lambda: [colleague]) is expected
