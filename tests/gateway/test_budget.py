import contextlib

import pytest

from batchyard.errors import Overloaded
from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.http.errors import error_response
from batchyard.gateway.http.transfer import MAX_SPELLS, MIN_RATE, TransferDeadline


def test_several_floods_together_leave_room_for_a_quiet_model():
    budget = MemoryBudget(1000)
    for model in "abc" * 500:
        with contextlib.suppress(Overloaded):
            MemoryReservation(budget, model).grow_to(1)
    assert budget.total == 900
    MemoryReservation(budget, "quiet").grow_to(100)
    with pytest.raises(Overloaded):
        MemoryReservation(budget, "another").grow_to(1)


def test_a_caller_that_keeps_the_least_rate_is_still_given_up_in_the_end():
    pace, now = TransferDeadline(30, now=0), 0
    while now < pace.due:
        now += 1
        pace.note(now * MIN_RATE * 2, now)
    assert now == 30 * MAX_SPELLS


def test_a_caller_is_told_when_to_try_again():
    assert error_response(Overloaded("full", retry_after=7)).headers["retry-after"] == "7"
