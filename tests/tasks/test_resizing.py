"""Tests that no short cut around a checkpoint's image processor changes a pixel."""

from unittest import mock

import numpy as np
import pytest
import transformers
from PIL import Image

from batchyard.tasks.vision import resizing
from batchyard.tasks.vision.features import ProcessorExtractor
from batchyard.tasks.vision.pixel_bytes import to_values
from tests.checkpoints import picture

SIZES = [(1280, 960), (961, 1279), (700, 700), (1500, 501), (1700, 400), (257, 300), (90, 60), (3, 3), (1, 1)]
SIZES += np.random.default_rng(0).integers(100, 600, (12, 2)).tolist()
LIMITED = {"size": {"shortest_edge": 160, "longest_edge": 267}}
SQUARE = {"height": 96, "width": 96}


def processor_of(kind, **settings):
    return getattr(transformers, f"{kind}ImageProcessorPil")(**settings)


@pytest.mark.parametrize(
    ("kind", "settings", "form", "processor_sees"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}}, "bytes", "nothing"),
        ("ConvNext", {"size": {"shortest_edge": 384}}, "bytes", "nothing"),
        ("ViT", {}, "bytes", "nothing"),
        ("ViT", {"size": {"height": 47, "width": 80}, "do_normalize": False}, "bytes", "nothing"),
        ("ViT", {"do_rescale": False, "do_normalize": False}, "bytes", "nothing"),
        ("Siglip", {}, "bytes", "nothing"),
        ("CLIP", {}, "bytes", "nothing"),
        ("CLIP", {"size": 64, "crop_size": {"height": 51, "width": 77}}, "bytes", "nothing"),
        ("Bit", {}, "bytes", "nothing"),
        ("Beit", {}, "bytes", "nothing"),
        ("DeiT", {}, "bytes", "nothing"),
        ("MobileNetV2", {}, "bytes", "nothing"),
        ("PoolFormer", {}, "bytes", "nothing"),
        ("EfficientNet", {"include_top": False, "rescale_offset": True}, "bytes", "nothing"),
        ("Detr", LIMITED, "bytes", "nothing"),
        ("RTDetr", {"size": {"height": 160, "width": 160}}, "bytes", "nothing"),
        ("MobileViT", {}, "bytes", "a small image"),  # It reverses the channels.
        ("Levit", {}, "bytes", "the photo"),
        ("Yolos", LIMITED, "bytes", "the photo"),
        ("CLIP", {"do_resize": False}, "bytes", "the photo"),
        ("EfficientNet", {}, "values", "a small image"),  # It divides even when told not to normalise.
        ("ViT", {"do_pad": True, "pad_size": {"height": 256, "width": 256}}, "values", "a small image"),
        ("Detr", {"size": SQUARE, "pad_size": SQUARE}, "values", "a small image"),  # It gives a mask.
        ("Detr", LIMITED | {"pad_size": {"height": 270, "width": 270}}, "values", "the photo"),
        ("DPT", {"size": 100, "do_pad": True, "size_divisor": 32}, "values", "a small image"),
    ],
)
def test_every_route_gives_exactly_the_processors_values(kind, settings, form, processor_sees):
    processor = processor_of(kind, **settings)
    extract, photos = ProcessorExtractor(processor, masked=False), list(map(picture().resize, SIZES))
    for photo in photos:
        tensors = extract(photo)
        assert set(tensors) == ({"pixel_bytes", "pixel_table"} if form == "bytes" else {"pixel_values"})
        assert np.array_equal(to_values(tensors)["pixel_values"], processor(images=photo)["pixel_values"][0])

    with mock.patch.object(processor, "preprocess", wraps=processor.preprocess) as preprocess:
        extract(photos[0])
    seen = ["the photo" if call.args[0] is photos[0] else "a small image" for call in preprocess.mock_calls]
    assert (seen or ["nothing"]) == [processor_sees]


def test_an_image_that_is_narrower_than_any_trial_is_left_to_the_processor():
    processor = processor_of("ViT")
    extract = ProcessorExtractor(processor, masked=False)
    with mock.patch.object(processor, "preprocess", wraps=processor.preprocess) as preprocess:
        for width in (900, 901):
            extract(picture().resize((width, 300)))
    assert [call.args[0].width for call in preprocess.mock_calls] == [901]


def test_a_checkpoints_own_processor_normalises_even_if_it_would_pass_the_trial():
    class InvertsFlatImages(type(processor_of("ViT"))):
        def __call__(self, images, **options):
            is_flat = images.getcolors(1) is not None
            return super().__call__(
                images=images.point(lambda at: 255 - at) if is_flat else images, **options
            )

    tensors = ProcessorExtractor(InvertsFlatImages(), masked=False)(Image.new("RGB", (300, 300), "white"))
    assert np.unique(to_values(tensors)["pixel_values"]).tolist() == [-1]


def test_a_processor_that_fails_on_a_trial_image_still_serves_the_others():
    processor = processor_of("Detr", size={"shortest_edge": 64, "longest_edge": 900}, pad_size=(100, 100))
    assert resizing.run_trials(processor) == []
    photo = picture().resize((1000, 900))
    found = ProcessorExtractor(processor, masked=False)(photo)["pixel_values"]
    assert np.array_equal(found, processor(images=photo)["pixel_values"][0])


def test_a_size_that_is_an_area_does_not_make_the_trial_images_huge():
    processor = processor_of("Qwen2VL", size={"shortest_edge": 40 * 40, "longest_edge": 200 * 200})
    assert max(trial.image.width for trial in resizing.run_trials(processor)) < 1000
