"""Which replica loads a model, and when a new replica counts as warm."""

import pytest

from batchyard.messages import ModelState, ProcessReport, Queue, QueueEntry, QueueHead, Stage
from batchyard.policy.replicas import LoadDecision, WarmupState, decide_load, warmup_state


def replica(process, shm_domain="here", **states):
    return ProcessReport(
        Stage.INFER, "", {id: ModelState(state) for id, state in states.items()}, shm_domain, process
    )


def decisions(reports, waited=0.0, revision="a"):
    """Return each replica's decision about a queue whose front item has waited for `waited` seconds."""
    head = QueueHead(Queue("here", revision, "x"), 1, QueueEntry("", 1), 100 - waited, 200)
    return [decide_load(head, report.process, reports, 100) for report in reports]


@pytest.mark.parametrize(
    ("state", "waited", "expected"),
    [
        ("loaded", 0.1, LoadDecision.SKIP),
        ("loaded", 2, LoadDecision.LOAD_IF_ROOM),
        ("loading", 20, LoadDecision.SKIP),
        ("failed", 2, LoadDecision.LOAD),
    ],
)
def test_a_model_is_left_to_its_holder_until_that_is_behind(state, waited, expected):
    assert decisions([replica("ours"), replica("theirs", a=state)], waited)[0] is expected


def test_a_holder_that_cannot_read_the_queue_does_not_count():
    assert decisions([replica("ours"), replica("theirs", "there", a="loaded")])[0] is LoadDecision.LOAD


def test_one_replica_loads_a_cold_model_and_the_emptiest_goes_first():
    equals = [replica(name) for name in ("4fe1c2", "a07b99", "31d5e8")]
    chosen = [decisions(equals, revision=str(number)) for number in range(40)]
    assert {each.count(LoadDecision.LOAD) for each in chosen} == {1}
    assert {each.index(LoadDecision.LOAD) for each in chosen} == {0, 1, 2}
    assert decisions([replica("full", b="loaded"), replica("empty")]) == [
        LoadDecision.SKIP,
        LoadDecision.LOAD,
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (ModelState("loaded", loads=1), ModelState("loaded"), WarmupState.WARM),
        (ModelState("loading"), ModelState("failed", "broken"), WarmupState.COLD),
        (ModelState("failed", "broken"), ModelState("loaded"), WarmupState.COLD),
        (ModelState("failed", "broken"), ModelState("loading"), WarmupState.COLD),
        (ModelState("failed", "broken"), ModelState("failed", "broken"), WarmupState.NO_WORSE_THAN_PEERS),
    ],
)
def test_a_new_process_must_load_each_pinned_model_that_another_holds(ours, theirs, expected):
    peer = ProcessReport(Stage.INFER, "", {"pinned": theirs, "other": ModelState("loaded")})
    assert warmup_state(["pinned"], {"pinned": ours}, lambda: [peer]) is expected
