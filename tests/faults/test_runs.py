"""Short runs of `make chaos` and `make small-shm`. They assert no speed."""

from contextlib import contextmanager
from functools import partial

import pytest

from batchyard.settings import Settings
from benchmarks import questions, stack
from benchmarks.faults import chaos, small_shm, verdicts
from benchmarks.faults.outcomes import HOPS, shared_memory_share
from benchmarks.faults.schedule import KINDS
from benchmarks.load import Question
from tests.checkpoints import Pipeline, tiny_classifier
from tests.servers import eventually

SEED, REQUESTS = 0, 2600


@contextmanager
def arena(folder, replay):
    try:
        with chaos.arena(replay, folder / "log") as ring:
            ring.calm()
            yield ring
    finally:
        print(*(log.read_text() for log in folder.glob("log")))


def test_every_kind_of_fault_loses_nothing_and_leaves_nothing(tmp_path):
    with arena(tmp_path, replay=True) as ring:
        record = ring.play(SEED, REQUESTS, len(KINDS))
        answers = verdicts.on_answers(record.tally, REQUESTS)
        assert answers.met, answers
        assert {each.fault.kind for each in record.strikes} == set(KINDS)
        assert record.reruns > 0
        assert all(shared_memory_share(record.tally.right, hop) > 0 for hop in HOPS)
        eventually(lambda: not ring.rig.footprint().work())


def test_the_same_run_fails_with_replay_off(tmp_path):
    with arena(tmp_path, replay=False) as ring:
        record = ring.play(SEED, REQUESTS, len(KINDS), until_a_loss=True)
    control = verdicts.on_control(record.tally, record.strikes)
    assert control.met, control


def test_photos_are_answered_on_a_small_tmpfs_even_when_it_is_full(tmp_path):
    if why := small_shm.obstacle():
        pytest.skip(f"no tmpfs can be mounted: {why}")
    folder, photos = tiny_classifier(tmp_path / "classifier", labels=1000), questions.photos((320, 240), 90)
    alone = Pipeline(folder, Settings(cache_dir=tmp_path / "cache"))
    asked = [
        Question(small_shm.NAME, photo, partial(questions.ranks_first, alone.one(photo)[0]), "image/jpeg")
        for photo in photos
    ]
    model = stack.model(small_shm.NAME, f"file://{folder}", engine="torch")
    record = small_shm.measure(model, asked, requests=240, callers=16)
    assert [str(each) for each in small_shm.judge(record) if not each.met] == []
