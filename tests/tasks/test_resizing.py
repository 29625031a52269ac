"""Tests that resizing an image before its processor sees it changes no pixel."""

import numpy as np
import pytest
import transformers

from batchyard.tasks.vision.resizing import EarlyResize, early_resize_for
from tests.checkpoints import picture

SIZES = [(1280, 960), (961, 1279), (700, 700), (1500, 501), (1700, 400), (257, 300), (90, 60)]


@pytest.mark.parametrize(
    ("kind", "settings", "is_taken"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}}, True),
        ("ViT", {}, True),
        ("Siglip", {}, True),
        ("CLIP", {}, True),
        ("Bit", {}, True),
        ("ConvNext", {"size": {"shortest_edge": 384}}, False),
        ("CLIP", {"do_resize": False}, False),
        ("Detr", {}, False),
    ],
)
def test_resizing_first_changes_no_pixel(kind, settings, is_taken):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    first_step = early_resize_for(processor)
    assert isinstance(first_step, EarlyResize) == is_taken
    for photo in map(picture().resize, SIZES):
        plain, short = (processor(images=each)["pixel_values"][0] for each in (photo, first_step(photo)))
        assert np.array_equal(plain, short)
