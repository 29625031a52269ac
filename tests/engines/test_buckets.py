import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.engines.pytorch.buckets import bucket_of, fill
from batchyard.tasks.base.batching import collate


def texts(*lengths):
    return collate(
        [{"input_ids": np.arange(1, length + 1), "prompt_length": np.array(1)} for length in lengths]
    )


@given(st.lists(st.integers(1, 512), min_size=1, max_size=40))
def test_a_filled_call_keeps_every_item_and_masks_what_was_added(lengths):
    inputs = texts(*lengths)
    filled = fill(inputs, bucket_of(inputs, 512))
    items, tokens = filled["input_ids"].shape
    assert len(lengths) <= items < 2 * len(lengths)
    assert max(lengths) <= tokens <= max(2 * max(lengths), 16)
    assert filled["attention_mask"].sum(1).tolist() == lengths + lengths[-1:] * (items - len(lengths))
    assert (filled["input_ids"][: len(lengths), : max(lengths)] == inputs["input_ids"]).all()
    assert filled["prompt_length"].tolist() == [1] * items


def test_few_lengths_cover_all_texts():
    lengths = {dict(bucket_of(texts(length), 512).shapes)["input_ids"][1] for length in range(1, 513)}
    assert sorted(lengths) == [16, 32, 64, 96, 128, 192, 256, 384, 512]


@pytest.mark.parametrize(("length", "has_bucket"), [(64, True), (65, False), (77, False), (128, True)])
def test_no_text_grows_past_the_longest_that_is_known_to_fit(length, has_bucket):
    assert (bucket_of(texts(length), 77) is not None) == has_bucket


def test_pictures_keep_their_size():
    bucket = bucket_of({"pixel_values": np.zeros((5, 3, 30, 50))}, 0)
    assert bucket == ((("pixel_values", (8, 3, 30, 50)),), False)
