"""Tests how much memory a built-in model is estimated to take, and that closing it frees that memory."""

import gc
import weakref

import pytest
import safetensors.torch
import torch

from batchyard.tasks import loading
from tests.checkpoints import Pipeline, no_files, photo, tiny_classifier, tiny_clip, tiny_encoder

pytestmark = pytest.mark.usefixtures("inline_export")


def with_a_head(folder):
    return tiny_encoder(folder, "BertForPreTraining")


def in_half_precision(folder):
    file = tiny_encoder(folder) / "model.safetensors"
    safetensors.torch.save_file(
        {name: each.half() for name, each in safetensors.torch.load_file(file).items()}, file
    )
    return folder


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
@pytest.mark.parametrize("make", [with_a_head, in_half_precision, tiny_clip, tiny_classifier])
def test_the_estimate_is_a_little_under_the_loaded_size(make, precision, tmp_path, settings):
    pipeline = Pipeline(make(tmp_path / "model"), settings, precision=precision)
    assert 0.75 < pipeline.fetched.memory_bytes / pipeline.model.memory_bytes <= 1


def test_pickled_weights_are_estimated_by_their_file(tmp_path, settings):
    folder = tiny_classifier(tmp_path / "model")
    torch.save(
        safetensors.torch.load_file(folder / "model.safetensors"), file := folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()
    assert Pipeline(folder, settings).fetched.memory_bytes == pytest.approx(file.stat().st_size, abs=4)


def test_a_kept_graph_is_estimated_as_one_copy_which_is_all_that_a_small_cache_gets(tmp_path, settings):
    settings = settings.model_copy(update={"threads": 2})
    roomy = Pipeline(tiny_encoder(tmp_path / "model"), settings, engine="onnx")
    revision = roomy.fetched.revision
    settings = settings.model_copy(update={"max_memory": roomy.model.memory_bytes})
    fetched = loading.fetch(revision, settings, no_files, weights=True)
    assert fetched.memory_bytes == loading.model_factory(fetched, settings)().memory_bytes
    assert fetched.memory_bytes == roomy.model.memory_bytes / 2


@pytest.mark.parametrize(("make", "sent"), [(tiny_encoder, "a"), (tiny_clip, "a"), (tiny_classifier, None)])
def test_closing_frees_the_weights_without_the_collector(make, sent, tmp_path, settings):
    folder = make(tmp_path / "model")
    gc.disable()
    try:
        pipeline = Pipeline(folder, settings)
        pipeline.one(sent or photo())
        weights = [weakref.ref(each) for each in pipeline.model._selector.engine.networks.parameters()]
        pipeline.model.close()
        assert {each() is None for each in weights} == {True}
    finally:
        gc.enable()
