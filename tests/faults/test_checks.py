"""The checks of the chaos and overload benchmarks must fail when they are given a faulty run."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.faults import chaos_checks, digest_requests, fine_tune_requests, overload_checks, schedule
from benchmarks.faults.chaos_checks import StorageUsage
from benchmarks.faults.outcomes import Outcome
from benchmarks.faults.schedule import KILLS, KINDS, InjectedFault, PlannedFault

REQUESTS = [
    digest_requests.request("left", 0),
    digest_requests.request("left", [1, 2]),
    digest_requests.request("right", 3),
]
ANSWERS = [
    {"number": 0, "digest": REQUESTS[0].digests[0]},
    [{"number": 1, "digest": REQUESTS[1].digests[0]}, {"number": 2, "digest": REQUESTS[1].digests[1]}],
    {"number": 3, "digest": REQUESTS[2].digests[0]},
]


def outcome(position=0, answer=None, due=0.0, latency=0.1, status=200, **fields):
    body = json.dumps(ANSWERS[position] if answer is None else answer).encode()
    return Outcome(REQUESTS[position], due, due, due + latency, status, body, **fields)


def group_answers(changed):
    """Group three right answers, after replacing those at the positions in `changed`."""
    return chaos_checks.group_answers(
        REQUESTS, {position: outcome(position) for position in range(3)} | changed
    )


def test_right_answers_pass_only_if_all_are_there():
    assert chaos_checks.check_answers(group_answers({}), 3).met
    assert not chaos_checks.check_answers(group_answers({}), 4).met


@pytest.mark.parametrize(
    ("position", "bad", "group"),
    [
        (0, outcome(status=503), "lost"),
        (0, outcome(status=0), "lost"),
        (0, outcome(answer=ANSWERS[0] | {"digest": "0" * 16}), "wrong"),
        (0, outcome(answer=ANSWERS[0] | {"digest": digest_requests.request("right", 0).digests[0]}), "wrong"),
        (0, replace(outcome(), body=b"\xff not JSON"), "wrong"),
        (1, outcome(1, ANSWERS[1][::-1]), "wrong"),
        (1, outcome(1, ANSWERS[1][:1]), "wrong"),
        (0, outcome(answer=ANSWERS[2]), "swapped"),
        (0, outcome(answer=ANSWERS[0] | {"digest": REQUESTS[2].digests[0]}), "swapped"),
        (1, outcome(1, [ANSWERS[1][0], ANSWERS[0]]), "swapped"),
    ],
)
def test_a_bad_answer_is_caught_and_named(position, bad, group):
    groups = group_answers({position: bad})
    assert getattr(groups, group) == [bad]
    assert not chaos_checks.check_answers(groups, 3).met


def test_no_two_items_have_the_same_answer():
    digests = [
        digest for each in itertools.islice(digest_requests.mixture(0), 2000) for digest in each.digests
    ]
    assert len(set(digests)) == len(digests) > 2000


def scores(first):
    return [{"label": "LABEL_0", "score": first}, {"label": "LABEL_1", "score": 1 - first}]


FINE_TUNE_ANSWERS = {
    "embedder": [[1.0, 0.0], [0.6, 0.8]],
    "twin": [[0.0, 1.0], [0.8, 0.6]],
    "classifier": [scores(0.9), scores(0.2)],
}


def fine_tune_outcome(model, answer=None, sent=0, batch=2):
    request = fine_tune_requests.request(model, ["a", "b"], FINE_TUNE_ANSWERS)
    body = json.dumps(answer or FINE_TUNE_ANSWERS[model]).encode()
    return Outcome(request, sent, sent, sent + 1, 200, body, f'infer;dur=1.0;desc="batch of {batch}, Redis"')


@pytest.mark.parametrize(
    ("model", "answer", "group"),
    [
        ("embedder", FINE_TUNE_ANSWERS["embedder"], "right"),
        ("classifier", [scores(0.9005), scores(0.2)[::-1]], "right"),
        ("classifier", [scores(0.902), scores(0.2)], "wrong"),
        ("embedder", FINE_TUNE_ANSWERS["embedder"][::-1], "wrong"),
        ("embedder", FINE_TUNE_ANSWERS["embedder"][:1], "wrong"),
        ("embedder", {"error": "none"}, "wrong"),
        ("embedder", [[1.0, 0.0], [0.8, 0.6]], "swapped"),
        ("embedder", FINE_TUNE_ANSWERS["classifier"], "swapped"),
    ],
)
def test_a_fine_tune_must_give_its_own_answer(model, answer, group):
    given = fine_tune_outcome(model, answer)
    assert getattr(chaos_checks.group_answers([given.request], {0: given}), group) == [given]


def test_a_batch_counts_as_mixed_only_if_one_model_cannot_have_filled_it():
    large = fine_tune_outcome("embedder", batch=4)
    assert chaos_checks.check_fine_tunes([large, fine_tune_outcome("twin")]).met
    assert chaos_checks.check_fine_tunes([large, fine_tune_outcome("embedder", sent=5)]).met
    assert not chaos_checks.check_fine_tunes([large, fine_tune_outcome("embedder", sent=0.5)]).met
    assert not chaos_checks.check_fine_tunes([outcome()]).met


def injected_fault(hit=1, alone=True, kind=KILLS[0]):
    return InjectedFault(PlannedFault(kind, 1, range(2), alone), time=5, hit=hit)


@pytest.mark.parametrize(
    ("held", "fault", "met"),
    [
        (outcome(due=4, latency=10.5), injected_fault(), True),
        (outcome(due=4, latency=11.5), injected_fault(), False),
        (outcome(due=4, latency=2, status=503), injected_fault(), False),
        (outcome(due=4, latency=2), injected_fault(hit=0), False),
        (outcome(due=4, latency=2), injected_fault(alone=False), False),
    ],
)
def test_recovery_is_timed_from_a_lone_kill_that_hit(held, fault, met):
    outcomes = {0: outcome(), 1: held, 2: outcome(due=6, latency=60)}
    assert chaos_checks.check_recovery(chaos_checks.recoveries([fault], outcomes)).met is met


def test_faults_that_hit_nothing_or_lack_a_kind_fail_the_check():
    assert chaos_checks.check_injected_faults([injected_fault(kind=kind) for kind in KINDS]).met
    assert not chaos_checks.check_injected_faults([injected_fault(kind=kind, hit=0) for kind in KINDS]).met
    assert not chaos_checks.check_injected_faults([injected_fault(kind=kind) for kind in KINDS[1:]]).met


def test_a_run_whose_lists_mostly_travelled_singly_fails_the_check():
    singly, in_blocks = injected_fault(), replace(injected_fault(), blocks=3)
    assert chaos_checks.check_blocks([in_blocks, in_blocks, singly]).met
    assert not chaos_checks.check_blocks([in_blocks, singly, singly]).met


def test_the_control_needs_a_loss_that_a_fault_caused():
    assert chaos_checks.check_control_run(
        group_answers({0: outcome(due=6, status=503)}), [injected_fault()]
    ).met
    assert not chaos_checks.check_control_run(
        group_answers({0: outcome(due=1, status=503)}), [injected_fault()]
    ).met
    assert not chaos_checks.check_control_run(group_answers({}), [injected_fault()]).met


def test_a_key_that_is_gone_does_not_hide_one_that_is_left():
    idle = StorageUsage(Counter([".id"]), 12, Counter(["batchyard:registry", "batchyard:process:*"]), 2**20)
    assert chaos_checks.check_redis(idle, idle, 0).met and chaos_checks.check_shared_memory(idle, idle, 0).met
    left = replace(
        idle, keys=Counter(["batchyard:registry", "batchyard:item:*"]), files=Counter(["*.tensors"])
    )
    assert not chaos_checks.check_redis(idle, left, 0).met
    assert not chaos_checks.check_redis(idle, replace(idle, redis_bytes=3 * 2**20), 0).met
    assert not chaos_checks.check_shared_memory(idle, left, 0).met
    assert (idle.item_data(), left.item_data()) == ([], ["*.tensors", "batchyard:item:*"])


@pytest.mark.parametrize("seed", range(5))
def test_a_seed_gives_one_schedule_with_every_kind_within_the_traffic(seed):
    faults = schedule.plan(seed, 20_000, 80)
    assert faults == schedule.plan(seed, 20_000, 80) != schedule.plan(seed + 1, 20_000, 80)
    assert len(faults) == 80
    for alone in (True, False):
        assert {each.kind for each in faults if each.alone is alone} == set(KINDS)
    assert all(0 < each.at < each.request_range.stop < 20_000 for each in faults)
    unwiped = itertools.takewhile(lambda each: each.kind.action not in schedule.WIPES, reversed(faults))
    assert {each.kind for each in unwiped} >= {kind for kind in KINDS if kind.stage}


def overload(admitted=10, refusal=0.002, offered=100, slow_for=0, growth=0, retry_after="1"):
    """Return the record of an overload of a model that answers ten requests a second."""
    during = [
        outcome(due=second + at / 100)
        if at < admitted
        else outcome(due=second + at / 100, latency=refusal, status=429, retry_after=retry_after)
        for second in range(9)
        for at in range(offered)
    ]
    after = [outcome(due=9 + at / 2, latency=1 if at / 2 < slow_for else 0.1) for at in range(30)]
    memory = {"gateway": [50 * 2**20 + growth * second for second in range(9)]}
    return overload_checks.OverloadRecord(10, 2, 0, 9, [outcome(due=-1)], during, after, memory)


@pytest.mark.parametrize(
    ("record", "missed"),
    [
        (overload(), []),
        (overload(slow_for=4), []),
        (overload(retry_after=""), [overload_checks.check_answers]),
        (overload(offered=90), [overload_checks.check_offered_load]),
        (overload(admitted=7), [overload_checks.check_throughput]),
        (replace(overload(), deadline=0.05), [overload_checks.check_throughput]),
        (overload(refusal=0.06), [overload_checks.check_refusals]),
        (overload(growth=2**20), [overload_checks.check_memory]),
        (overload(slow_for=7), [overload_checks.check_return_to_normal]),
    ],
)
def test_each_way_of_handling_an_overload_badly_misses_its_own_target(record, missed):
    assert [
        check
        for check in (overload_checks.check_answers, *overload_checks.FIGURE_CHECKS)
        if not check("case", record).met
    ] == missed
