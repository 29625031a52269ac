import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchyard.infer.slots import ExecutionSlots


@pytest.mark.parametrize(
    ("running", "joining", "fits"), [([2], 2, True), ([2, 2], 2, False), ([1], 2, False), ([2], 1, False)]
)
def test_batches_share_the_device_only_if_all_of_them_allow_it(running, joining, fits):
    finish = threading.Event()
    with ExecutionSlots() as slots, ThreadPoolExecutor() as threads:
        for allowed in running:
            slots.start(allowed, finish.wait, lambda _: None)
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
            slots.start(1, threading.get_ident, seen.append)
    assert (len(seen), len(set(seen))) == (50, 1)
