"""Tests the decision that a candidate's counts lead to."""

import pytest

from batchyard.messages import RolloutCounts, RolloutPolicy
from batchyard.registry.promotion import RolloutAction, decide

PROMOTE, REJECT = RolloutAction.PROMOTE, RolloutAction.REJECT
WAIT, APPROVE = RolloutAction.AWAIT_REQUESTS, RolloutAction.AWAIT_APPROVAL


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({}, WAIT),
        ({"requests": 99, "errors": 99}, WAIT),
        ({"requests": 99, "shared_errors": 1000, "dropped": 1000, "serving_requests": 1000}, WAIT),
        ({"requests": 100}, PROMOTE),
        ({"requests": 100, "errors": 1}, PROMOTE),
        ({"requests": 100, "errors": 2}, REJECT),
        ({"requests": 100, "errors": 11, "serving_requests": 900, "serving_errors": 90}, PROMOTE),
        ({"requests": 100, "errors": 12, "serving_requests": 900, "serving_errors": 90}, REJECT),
        ({"requests": 100, "compared": 200, "agreed": 190}, PROMOTE),
        ({"requests": 100, "compared": 200, "agreed": 189}, REJECT),
        ({"requests": 1, "crashes": 2}, WAIT),
        ({"requests": 1, "crashes": 3}, REJECT),
    ],
)
def test_the_default_policy(counts, expected):
    assert decide(RolloutPolicy("shadow"), RolloutCounts(**counts)).action is expected


def test_bad_inputs_neither_reject_a_good_canary_nor_hide_a_bad_one():
    def action(errors, shared, serving_errors):
        counts = RolloutCounts(
            100, errors, shared_errors=shared, serving_requests=1000, serving_errors=serving_errors
        )
        return decide(RolloutPolicy("canary"), counts).action

    assert action(errors=0, shared=25, serving_errors=100) is PROMOTE
    assert action(errors=5, shared=25, serving_errors=200) is REJECT


def test_a_working_candidate_replaces_a_revision_that_fails_everything():
    counts = RolloutCounts(100, serving_requests=100, serving_errors=100)
    assert decide(RolloutPolicy("shadow"), counts).action is PROMOTE


def test_manual_promotion_waits_for_approval_and_still_rejects():
    policy = RolloutPolicy("canary", promote="manual")
    actions = [decide(policy, RolloutCounts(*each)).action for each in ((99, 0), (100, 0), (100, 20))]
    assert actions == [WAIT, APPROVE, REJECT]


def test_a_rejection_gives_the_figures_and_the_limit():
    failing = RolloutCounts(100, 20, serving_requests=900, error_codes={"model_error": 20})
    assert decide(RolloutPolicy("canary"), failing).rejection == (
        "it failed 20.0% of 100 requests (20 model_error), and the serving revision 0.0%;"
        " maxErrorRate is 0.01"
    )
    assert decide(RolloutPolicy("shadow"), RolloutCounts(100, compared=100, agreed=3)).rejection == (
        "3 of its 100 answers (3.0%) agreed with the serving revision's; minAgreement is 0.95"
    )
