"""A worker copes with a large transfer, which may end at any moment on its other thread."""

import threading
import time
from unittest import mock

import pytest

from batchyard.messages import Reply, Stage
from batchyard.workers.transfers import ClaimedGroup
from batchyard.workers.worker import Worker
from tests.servers import eventually


@pytest.fixture
def may_commit():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def runtime(may_commit):
    runtime = mock.Mock()
    runtime.consumer.commit.side_effect = lambda *_: may_commit.wait() and None
    runtime.client.wait_for_wakeup.return_value = False
    return runtime


@pytest.fixture
def worker(runtime):
    """Return a worker that is committing a large answer."""
    worker = Worker(Stage.POSTPROCESS, runtime, mock.Mock())
    worker._transfers.commit("revision", 1, [Reply("item", stored_bytes=2**20)], [])
    return worker


def test_the_queues_are_read_again_if_the_commit_ends_during_a_snapshot(worker, runtime, may_commit):
    def end_commit(**_):
        may_commit.set()
        eventually(lambda: runtime.client.notify.called)

    runtime.scheduler.choose.side_effect = end_commit
    worker.run_until_idle(threading.Event())
    assert [call.kwargs["is_idle"] for call in runtime.scheduler.choose.call_args_list] == [False, True]


def test_a_drain_asks_for_remaining_work_only_after_the_commit(worker, runtime, may_commit):
    had_ended = []
    runtime.scheduler.is_drained.side_effect = lambda: had_ended.append(may_commit.is_set()) or True
    drain = threading.Thread(target=worker.drain)
    drain.start()
    time.sleep(0.2)  # A drain that did not wait would have asked by now.
    may_commit.set()
    drain.join()
    assert had_ended == [True]


def test_another_model_is_served_while_a_large_input_is_read(runtime, may_commit):
    worker, order = Worker(Stage.PREPROCESS, runtime, mock.Mock()), []
    large, small = (
        ClaimedGroup(mock.Mock(lone=None), [mock.Mock(stored_input=each)], 1) for each in ("pieces", None)
    )
    grants = iter([large.grant, small.grant])

    def execute(grant, *_):
        order.append(grant)
        may_commit.set()
        return []

    def choose(may_start, **_):
        own_queue = mock.Mock(**{"queue.revision": large.grant.revision.id})
        order.append(may_start(own_queue))
        return next(grants, None)

    runtime.scheduler.choose.side_effect = choose
    runtime.consumer.read_inputs.side_effect = lambda jobs: may_commit.wait(30) and jobs
    worker._claim_group, worker._execute = mock.Mock(side_effect=[large, small]), execute
    worker.run_until_idle(threading.Event())
    assert order[:3] == [True, False, small.grant]
    assert order.count(large.grant) == 1
