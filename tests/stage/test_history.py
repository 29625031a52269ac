import gc

from batchyard.messages import Queue, QueueEntry
from batchyard.stage.history import ServiceHistory


def reaches(root, wanted):
    """Return whether a string can be reached from an object's data."""
    seen, pending = set(), [root]
    while pending:
        each = pending.pop()
        if each is wanted:
            return True
        if id(each) not in seen and not isinstance(each, type):
            seen.add(id(each))
            pending += gc.get_referents(each)
    return False


def test_nothing_is_remembered_of_a_deleted_revision():
    history, kept, deleted = ServiceHistory({}.get), "kept", "deleted"
    for queue in (Queue("any", kept, "x"), Queue("any", deleted, "x")):
        history.charge(queue, 1)
        history.record_items(queue, 1, 1, 1)
        history.turns(queue).record(1, 1)
        history.overtakers(queue, [QueueEntry("item", 1)])
    assert reaches(history, deleted)
    history.keep_only({kept})
    assert (reaches(history, kept), reaches(history, deleted)) == (True, False)
    assert history.item_seconds(Queue("any", kept, "x")) == 1


def test_no_turn_is_shortened_for_an_update_that_is_being_tested():
    history, serving = ServiceHistory({}.get), Queue("", "serving", "json")
    history.charge(serving, 1)
    history.charge(Queue("", "candidate", "json"), 0.01)
    assert history.has_quiet_neighbour(serving)
    history.successors = {"candidate"}
    assert not history.has_quiet_neighbour(serving)
