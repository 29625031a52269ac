"""The memory budget, the deadline of a slow transfer, and the advice to retry."""

import contextlib

import pytest

from batchyard.errors import Overloaded
from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.http.errors import error_response
from batchyard.gateway.http.transfer import MAX_PERIODS, MIN_BYTES_PER_SECOND, TransferDeadline
from batchyard.messages import Priority


def test_several_floods_together_leave_room_for_a_quiet_model():
    budget = MemoryBudget(1000)
    for model in "abc" * 500:
        with contextlib.suppress(Overloaded):
            MemoryReservation(budget, model).grow_to(1)
    assert budget.total == 900
    MemoryReservation(budget, "quiet").grow_to(100)
    with pytest.raises(Overloaded):
        MemoryReservation(budget, "another").grow_to(1)


def test_one_keys_flood_leaves_room_in_its_model_for_other_keys_and_priorities():
    budget = MemoryBudget(1000)

    def reserve(nbytes, *sender):
        (reservation := MemoryReservation(budget)).assign_to("model", *sender)
        reservation.grow_to(nbytes)

    for _ in range(750):
        reserve(1, "bulk", Priority.LOW)
    reserve(40, "other", Priority.LOW)
    reserve(40, "bulk", Priority.NORMAL)
    with pytest.raises(Overloaded):
        reserve(1, "bulk", Priority.LOW)
    MemoryReservation(budget, "quiet").grow_to(170)


def test_a_caller_that_keeps_the_minimum_rate_is_still_dropped_in_the_end():
    deadline, now = TransferDeadline(30, now=0), 0
    while now < deadline.at:
        now += 1
        deadline.record_progress(now * MIN_BYTES_PER_SECOND * 2, now)
    assert now == 30 * MAX_PERIODS


def test_a_caller_is_told_when_to_try_again():
    assert error_response(Overloaded("full", retry_after=7)).headers["retry-after"] == "7"


def test_work_that_no_caller_waits_for_is_shed_before_a_request_is_refused():
    budget = MemoryBudget(1000)
    MemoryReservation(budget, "other").grow_to(100)
    (copy := MemoryReservation(budget, "model")).grow_to(400)

    def shed():
        before = budget.total
        copy.release()
        return budget.total < before

    budget.shed = shed
    MemoryReservation(budget, "model").grow_to(600)
    assert budget.total == 700
    with pytest.raises(Overloaded):
        MemoryReservation(budget, "model").grow_to(600)
