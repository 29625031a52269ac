"""Tests how a batch is split into calls and padded."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.engines.pytorch.eager import EagerEngine
from batchyard.tasks.base.batching import CallLimits, collate, plan_calls, plan_fixed_calls, split_by_length
from tests.checkpoints import TEXTS, Pipeline, photo, tiny_classifier, tiny_encoder

LIMITS = CallLimits(padding=10, tokens=200, images=2)


@given(st.lists(st.integers(1, 300), min_size=1))
def test_every_text_is_in_one_call_and_no_call_passes_the_limits(lengths):
    calls = split_by_length(lengths, LIMITS)
    assert sorted(at for call in calls for at in call) == list(range(len(lengths)))
    for call in calls:
        padded = len(call) * max(lengths[at] for at in call)
        assert padded - sum(lengths[at] for at in call) <= LIMITS.padding
        assert padded <= LIMITS.tokens or len(call) == 1


def test_like_lengths_share_a_call():
    assert split_by_length([5, 60, 6, 58, 5], LIMITS) == [[1, 3], [2, 0, 4]]


def test_only_images_of_one_shape_share_a_call():
    items = [{"pixel_values": np.zeros((3, 4, width))} for width in (4, 5, 4, 4)]
    assert plan_calls(items, LIMITS) == [[0, 2], [3], [1]]
    assert plan_fixed_calls(items) == [[0, 2, 3, 3], [1, 1, 1, 1]]


def test_texts_are_padded_on_the_right():
    inputs = collate([{"input_ids": np.array([7])}, {"input_ids": np.array([8, 9])}])
    assert inputs["input_ids"].tolist() == [[7, 0], [8, 9]]
    assert inputs["attention_mask"].tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(("make", "sent"), [(tiny_encoder, TEXTS), (tiny_classifier, None)])
def test_a_batch_of_fixed_size_is_one_call_with_the_same_answers(make, sent, tmp_path, settings, monkeypatch):
    def counted(engine, network, inputs):
        sizes.append(len(next(iter(inputs.values()))))
        return run(engine, network, inputs)

    folder, sent, sizes, run = make(tmp_path / "model"), sent or [photo()] * 6, [], EagerEngine.run
    monkeypatch.setattr(EagerEngine, "run", counted)
    fixed = Pipeline(folder, settings, fixed_size=True).batch(sent)
    assert sizes == [6]
    cut = Pipeline(folder, settings).batch(sent)
    assert len(sizes) > 2
    for found, expected in zip(fixed, cut, strict=True):
        assert found[0] == pytest.approx(expected[0], abs=1e-4)
