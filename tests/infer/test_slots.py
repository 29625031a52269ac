"""When batches may run side by side, and on which threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchyard.infer.slots import ExecutionSlots


def run_in(slot, compute):
    with slot:
        compute()


@pytest.mark.parametrize(
    ("running", "joining", "fits"), [([2], 2, True), ([2, 2], 2, False), ([1], 2, False), ([2], 1, False)]
)
def test_batches_share_the_device_only_if_all_of_them_allow_it(running, joining, fits):
    finish = threading.Event()
    with ExecutionSlots() as slots, ThreadPoolExecutor() as threads:
        for concurrency in running:
            slots.start(concurrency, run_in, finish.wait)
        room = threads.submit(slots.wait_for_room, joining)
        try:
            if fits:
                room.result(30)
            else:
                with pytest.raises(TimeoutError):
                    room.result(0.1)
        finally:
            finish.set()
        room.result(30)


def test_a_model_that_runs_alone_stays_on_one_thread():
    seen = []
    with ExecutionSlots() as slots:
        for _ in range(50):
            slots.wait_for_room(1)
            slots.start(1, run_in, lambda: seen.append(threading.get_ident()))
    assert (len(seen), len(set(seen))) == (50, 1)


def test_a_slot_is_free_while_its_batch_is_still_being_committed():
    committed = threading.Event()

    def run(slot, commit):
        with slot:
            pass
        commit()

    with ExecutionSlots() as slots:
        slots.start(1, run, committed.wait)
        try:
            assert slots.wait_for_room(1, timeout=30)
        finally:
            committed.set()
