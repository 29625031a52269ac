import contextlib

import pytest

from batchyard.errors import Overloaded
from batchyard.gateway.budget import Budget, Hold
from batchyard.gateway.pace import MAX_SPELLS, MIN_RATE, Pace
from batchyard.gateway.refusals import refusal


def test_several_floods_together_leave_room_for_a_quiet_model():
    budget = Budget(1000)
    for model in "abc" * 500:
        with contextlib.suppress(Overloaded):
            Hold(budget, model).grow_to(1)
    assert budget.total == 900
    Hold(budget, "quiet").grow_to(100)
    with pytest.raises(Overloaded):
        Hold(budget, "another").grow_to(1)


def test_a_caller_that_keeps_the_least_rate_is_still_given_up_in_the_end():
    pace, now = Pace(30, now=0), 0
    while now < pace.due:
        now += 1
        pace.note(now * MIN_RATE * 2, now)
    assert now == 30 * MAX_SPELLS


def test_a_caller_is_told_when_to_try_again():
    assert refusal(Overloaded("full", retry_after=7)).headers["retry-after"] == "7"
