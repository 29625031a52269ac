"""Which fine-tunes share a batch, and how they and other models are kept from hurting each other."""

import pytest

from batchyard.messages import QUARANTINE, Priority, Queue, QueueEntry, QueueHead
from batchyard.policy.batches import select_batch
from batchyard.policy.scheduler import OVERDUE_SECONDS, FairShareUsage, QueueCandidate
from batchyard.policy.siblings import SiblingUsage, take_turns

NOW = 1000.0


def queue(name, kind="x"):
    """A name such as `a.1` is a fine-tune of the base `a`."""
    return Queue("any", name, kind)


class Usage(SiblingUsage):
    def __init__(self, used):
        self.own = FairShareUsage()
        super().__init__(self.own, lambda name: name.rpartition(".")[0] or None)
        for name, seconds in used.items():
            self.charge(queue(name), seconds, NOW)

    def candidate(self, name, kind="x", waited=0.0, max_size=32):
        head = QueueHead(queue(name, kind), 1, QueueEntry("", 1), NOW - waited, NOW + 60)
        return QueueCandidate(head, max_size, 0, head.since, self.own.recent_usage(head.queue, NOW))

    def joining(self, winner, *others):
        return [each.head.queue.revision for each in self.companions(winner, [winner, *others], NOW)]


SPREAD = {f"a.{number}": 0.002 * (1 + number % 5) for number in range(200)}
"""A flood that is spread over many fine-tunes, some of which have used five times as much as others."""


def test_only_siblings_with_the_same_kind_and_size_join_and_the_longest_wait_goes_first():
    usage = Usage({})
    others = [
        usage.candidate("a.2", waited=0.1),
        usage.candidate("a.3", waited=0.2),
        usage.candidate("a.4", kind="y"),
        usage.candidate("a.5", max_size=8),
        usage.candidate("b.1"),
        usage.candidate("plain"),
    ]
    assert usage.joining(usage.candidate("a.1"), *others) == ["a.3", "a.2"]
    assert usage.joining(usage.candidate("alone"), *others) == []


def test_quarantined_items_share_no_batch():
    usage = Usage({})
    assert usage.joining(usage.candidate("a.1", QUARANTINE), usage.candidate("a.2", QUARANTINE)) == []


def test_a_flood_does_not_join_a_quiet_sibling_but_takes_it_along():
    usage = Usage({"a.flood": 1, "a.other_flood": 0.8, "a.quiet": 0.05})
    flood, other, quiet = map(usage.candidate, ("a.flood", "a.other_flood", "a.quiet"))
    assert usage.joining(quiet, flood, other) == []
    assert usage.joining(other, flood, quiet) == ["a.quiet", "a.flood"]
    assert usage.has_quiet_neighbour(queue("a.flood"), NOW)
    assert usage.is_quiet_beside(queue("a.quiet"), queue("a.flood"), NOW)


def test_siblings_that_share_a_flood_are_not_quiet_beside_each_other():
    usage = Usage(SPREAD)
    assert usage.joining(usage.candidate("a.new"), usage.candidate("a.199")) == ["a.199"]
    assert not usage.has_quiet_neighbour(queue("a.199"), NOW)
    assert not usage.is_quiet_beside(queue("a.new"), queue("a.199"), NOW)


def test_another_model_is_quiet_beside_all_of_the_siblings_together():
    usage = Usage({"plain": 0.1} | SPREAD)
    assert usage.has_quiet_neighbour(queue("a.new"), NOW)
    assert usage.is_quiet_beside(queue("plain"), queue("a.new"), NOW)


@pytest.mark.parametrize(
    ("used", "waited", "winner"), [(0.1, 0, "plain"), (1, 0, "a.new"), (0.1, OVERDUE_SECONDS, "plain")]
)
def test_a_fine_tune_gives_way_to_a_quiet_model_even_if_it_is_overdue(used, waited, winner):
    usage = Usage({"plain": used} | SPREAD)
    chosen = usage.choose([usage.candidate("plain"), usage.candidate("a.new", waited=waited)], NOW)
    assert chosen.head.queue.revision == winner


def test_fine_tunes_stop_giving_way_once_they_have_not_been_served_for_a_while():
    usage = Usage(SPREAD)
    assert usage.choose(
        [usage.candidate("plain"), usage.candidate("a.1", waited=1)], NOW + 3
    ).head.queue == queue("a.1")


def test_queues_take_turns():
    assert take_turns([[1, 2, 3], [4], [5, 6]]) == [1, 4, 5, 2, 6, 3]


def test_the_winners_entry_is_in_its_batch_whatever_its_siblings_priority():
    entries = [QueueEntry("low", 1, 0, Priority.LOW), *(QueueEntry(str(n), 1) for n in range(9))]
    assert select_batch(entries, 4)[0].item == "low"
