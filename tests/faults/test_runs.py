"""These tests are short runs of `make chaos` and `make small-shm`. They assert nothing about speed."""

import os
from contextlib import contextmanager
from functools import partial

import pytest

from batchyard.settings import Settings
from benchmarks import checked_requests, stack
from benchmarks.faults import chaos, chaos_checks, small_shm
from benchmarks.faults.outcomes import HOPS, shared_memory_share
from benchmarks.faults.schedule import KINDS
from benchmarks.load import CheckedRequest
from tests.checkpoints import Pipeline, tiny_classifier
from tests.servers import eventually

SEED, REQUESTS = 0, 2600
ALWAYS_FORM_BLOCKS = """
from batchyard.policy import blocks

blocks.CHEAP_SECONDS = blocks.BLOCK_SECONDS = blocks.SHORT_BLOCK_SECONDS = float("inf")
"""


@pytest.fixture
def _always_form_blocks(tmp_path, monkeypatch):
    """Make the stack send lists as blocks. On a busy machine, it would measure every item as too costly."""
    (tmp_path / "sitecustomize.py").write_text(ALWAYS_FORM_BLOCKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@contextmanager
def chaos_runner(folder, replay, fine_tunes):
    try:
        with chaos.chaos_runner(replay, folder / "log", fine_tunes) as runner:
            runner.run_without_faults()
            yield runner
    finally:
        print(*(log.read_text() for log in folder.glob("log")))


@pytest.mark.usefixtures("_always_form_blocks")
def test_every_kind_of_fault_loses_nothing_and_leaves_nothing(tmp_path):
    with chaos_runner(tmp_path, replay=True, fine_tunes=True) as runner:
        record = runner.run_with_faults(SEED, REQUESTS, len(KINDS))
        answers = chaos_checks.check_answers(record.answers, REQUESTS)
        assert answers.met, answers
        fine_tunes = chaos_checks.check_fine_tunes(record.answers.right)
        assert fine_tunes.met, fine_tunes
        assert {each.fault.kind for each in record.injected} == set(KINDS)
        assert record.reruns > 0
        assert any(each.blocks for each in record.injected)
        assert all(shared_memory_share(record.answers.right, hop) > 0 for hop in HOPS)
        eventually(lambda: not runner.harness.storage_usage().item_data())


def test_the_same_run_fails_with_replay_off(tmp_path):
    with chaos_runner(tmp_path, replay=False, fine_tunes=False) as runner:
        record = runner.run_with_faults(SEED, REQUESTS, len(KINDS), stop_at_first_loss=True)
    control = chaos_checks.check_control_run(record.answers, record.injected)
    assert control.met, control


def test_photos_are_answered_on_a_small_tmpfs_even_when_it_is_full(tmp_path):
    if why := small_shm.mount_error():
        pytest.skip(f"no tmpfs can be mounted: {why}")
    folder = tiny_classifier(tmp_path / "classifier", labels=1000)
    photos = checked_requests.photos((320, 240), 90)
    reference = Pipeline(folder, Settings(cache_dir=tmp_path / "cache"))
    requests = [
        CheckedRequest(
            small_shm.NAME,
            photo,
            partial(checked_requests.ranks_first, reference.one(photo)[0]),
            "image/jpeg",
        )
        for photo in photos
    ]
    model = stack.model(small_shm.NAME, f"file://{folder}", engine="torch")
    record = small_shm.measure(model, requests, requests=240, callers=16)
    assert [str(each) for each in small_shm.check_record(record) if not each.met] == []
