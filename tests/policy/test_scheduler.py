"""The fair-share score, and how long a batch waits to fill."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st
from msgspec import structs

from batchyard.messages import Priority, Queue, QueueEntry, QueueHead
from batchyard.policy.scheduler import (
    OVERDUE_SECONDS,
    FairShareUsage,
    QueueCandidate,
    choose,
    fill_deadline,
    score,
)

NOW = 1000.0


def queue_head(name="a", length=1, waited=0.0, priority=Priority.NORMAL, left=60.0):
    return QueueHead(
        Queue("any", name, "x"), length, QueueEntry("", 1, 0, priority), NOW - waited, NOW + left
    )


def candidate(*, used=0.0, max_wait=0.0, **fields):
    head = queue_head(**fields)
    return QueueCandidate(head, 32, max_wait, head.since, used)


CANDIDATES = st.builds(
    candidate,
    length=st.integers(1, 100),
    waited=st.floats(0, 5),
    priority=st.sampled_from(Priority),
    left=st.floats(0, 60),
    used=st.floats(0, 10),
    max_wait=st.floats(0, 1),
)


@seed(1)
@given(CANDIDATES, st.floats(0, 10), st.integers(0, 100))
def test_more_waiting_never_lowers_a_score_in_time_or_in_items(each, later, more):
    fuller = replace(each, head=structs.replace(each.head, length=each.head.length + more))
    assert score(each, NOW + later) >= score(each, NOW)
    assert score(fuller, NOW) >= score(each, NOW)
    assert fill_deadline(fuller) <= fill_deadline(each)


@seed(2)
@given(st.lists(CANDIDATES, min_size=1))
def test_whatever_else_waits_the_longest_overdue_goes_first(candidates):
    chosen, since = choose(candidates, NOW), min(each.unserved_since for each in candidates)
    assert (chosen is None) == all(fill_deadline(each) > NOW for each in candidates)
    assert NOW - since < OVERDUE_SECONDS or chosen.unserved_since == since


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"length": 32}, {"length": 1, "waited": 0.1}),
        ({"length": 1, "waited": 0.3}, {"length": 32}),
        ({"length": 1}, {"length": 5000, "waited": 0.2, "used": 1}),
        ({"priority": Priority.HIGH}, {"length": 32, "waited": 0.2}),
        ({}, {"priority": Priority.LOW, "length": 32, "waited": 0.2}),
        ({"left": 0.5}, {"length": 32, "waited": 0.2}),
    ],
)
def test_fullness_waiting_use_priority_and_deadlines_are_weighed(first, second):
    winner = candidate(**first)
    assert choose([candidate(**second), winner], NOW) is winner


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({"waited": 1}, 3),
        ({"left": 2}, 1),
        ({"length": 32}, -math.inf),
        ({"priority": Priority.HIGH}, -math.inf),
    ],
)
def test_a_batch_waits_to_fill_unless_it_is_full_or_urgent(fields, seconds):
    each = candidate(max_wait=4, **fields)
    assert fill_deadline(each) - NOW == seconds
    assert (choose([each], NOW) is None) == (seconds > 0)


def test_a_queues_wait_runs_from_when_it_was_last_served_whichever_item_is_in_front():
    usage, queue = FairShareUsage(), queue_head().queue
    usage.observe([queue_head(waited=100)])
    usage.mark_served(queue, NOW - 3)
    for front in (queue_head(waited=100), queue_head(priority=Priority.HIGH)):
        usage.observe([front])
        assert usage.unserved_since(queue) == NOW - 3
    usage.observe([])
    usage.observe([queue_head(waited=1)])
    assert usage.unserved_since(queue) == NOW - 1
