"""Tests what fine-tunes of one base share, and that each stays a model of its own."""

import gc
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from batchyard.errors import ModelError
from batchyard.tasks import loading
from batchyard.tasks.finetunes import factors
from batchyard.tasks.finetunes.encoder import OPEN_ENCODERS, SharedEncoder
from tests.checkpoints import TEXTS, encoded, no_files, picture, revision_of
from tests.tasks.adapters import Served, edit, expected_outputs, only, save_adapter, tiny_base

TEXT = TEXTS[0]


@pytest.fixture
def base(tmp_path):
    return tiny_base(tmp_path / "base")


@pytest.fixture
def serve(tmp_path, base, settings):
    def serve(name, *head, fields=None, **options):
        save_adapter(tmp_path / name, base, *head, **options)
        return Served(tmp_path / name, settings, base, **fields or {})

    return serve


@pytest.fixture
def calls(monkeypatch):
    """The shape of the token ids in each call of a shared encoder."""
    shapes, encode = [], SharedEncoder.encode

    def record(self, inputs, rows):
        shapes.append(inputs["input_ids"].shape)
        return encode(self, inputs, rows)

    monkeypatch.setattr(SharedEncoder, "encode", record)
    return shapes


def test_the_base_is_opened_once_and_closed_with_its_last_user(serve):
    first, second = serve("first"), serve("second", "SEQ_CLS", 3, fields={"engine": "compile"})
    id, expected = first.fetched.base.id, second.outputs(TEXT)
    assert second.fetched.base.id == id
    assert first.model.shared_bytes == second.model.shared_bytes > 4 * second.model.memory_bytes
    assert second.fetched.memory_bytes == second.model.memory_bytes
    weights = weakref.ref(next(OPEN_ENCODERS.find(id)._selector.engine.networks.parameters()))
    first.model.close()
    first.model.close()
    np.testing.assert_array_equal(second.outputs(TEXT), expected)
    second.model.close()
    gc.collect()
    assert OPEN_ENCODERS.find(id) is None and weights() is None


def test_another_precision_or_changed_files_are_another_base(serve, base):
    first, narrow = serve("first"), serve("narrow", fields={"precision": "bfloat16"})
    os.utime(base / "model.safetensors", (1, 1))
    changed = serve("changed")
    assert len({each.fetched.base.id for each in (first, narrow, changed)}) == 3
    assert np.isfinite(narrow.outputs(TEXT)).all()
    with pytest.raises(ModelError, match="another base"):
        first.wrapped.predict([changed.item(TEXT)])


def test_a_plain_checkpoint_joins_only_if_it_is_asked_to_and_can(serve, base, settings):
    alone, id = Served(base, settings), serve("adapter").fetched.base.id
    assert (alone.fetched.base, alone.fetched.base_id, alone.model.shared_bytes) == (None, id, 0)
    joined = Served(base, settings, is_base=True)
    assert (joined.fetched.base.id, joined.model.memory_bytes) == (id, 0)
    np.testing.assert_allclose(joined.one(TEXT), alone.one(TEXT), atol=1e-5)
    edit(base / "config.json", a_key_of_a_training_script=True)
    unusual = Served(base, settings, is_base=True)
    assert (unusual.model.engine, unusual.fetched.base, unusual.fetched.base_id) == ("library", None, None)


def test_siblings_share_a_call_unless_a_rank_is_high(serve, calls, monkeypatch):
    models = [serve("low"), serve("other", "SEQ_CLS", 2, r=64), serve("high", r=65)]
    counts = [[] for _ in models]
    for served, found in zip(models, counts, strict=True):
        served.model.on_tokens = lambda *numbers, found=found: found.append(numbers)
    items = [models[0].item(TEXT), models[1].item("a"), models[2].item("a"), models[1].item("a cat")]
    models[2].wrapped.predict(items)
    assert calls == [(3, 8), (1, 3)]
    assert counts == [[(8, 0)], [(7, 9)], [(3, 0)]]
    monkeypatch.setattr(factors, "MAX_CALL_BYTES", 2 * models[0].model.memory_bytes)
    models[0].wrapped.predict([items[0]] * 3)
    assert calls[2:] == [(2, 8), (1, 8)]


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_a_row_that_overflows_fails_alone(serve, tmp_path, base, settings, inline_export, engine):
    healthy, adapted = serve("healthy", fields={"engine": engine}), save_adapter(tmp_path / "huge", base)
    with torch.no_grad():
        for weight in (each for each in adapted.parameters() if each.requires_grad):
            weight.mul_(1e30)
    adapted.save_pretrained(tmp_path / "huge")
    huge = Served(tmp_path / "huge", settings, base, engine=engine)
    bad, good = huge.wrapped.predict([huge.item(TEXT), healthy.item("a cat")])
    np.testing.assert_allclose(only(healthy.wrapped.outputs(good)), healthy.outputs("a cat"), atol=1e-5)
    with pytest.raises(ModelError, match="NaN or infinite"):
        huge.wrapped.outputs(bad)


def test_an_image_of_the_wrong_size_fails_alone(tmp_path, settings):
    base = tiny_base(tmp_path / "base", "vit")
    save_adapter(tmp_path / "right", base)
    shutil.copy(base / "preprocessor_config.json", shutil.copytree(tmp_path / "right", tmp_path / "wrong"))
    edit(tmp_path / "wrong/preprocessor_config.json", size=48)
    right, wrong, again = (Served(tmp_path / each, settings, base) for each in ("right", "wrong", "right"))
    assert right.before.pixels is again.before.pixels
    good, bad = right.wrapped.predict([each.item(encoded(picture())) for each in (right, wrong)])
    assert only(good).shape == (16,) and "correct the size" in str(bad)


def test_threads_never_get_a_siblings_answer(serve):
    models = [serve(str(rank), r=rank) for rank in (1, 2, 3, 4)]
    items, expected = [each.item(TEXT) for each in models], [each.outputs(TEXT) for each in models]

    def call(seed):
        chosen = np.random.default_rng(seed).integers(4, size=3)
        for at, result in zip(
            chosen, models[seed % 4].wrapped.predict([items[at] for at in chosen]), strict=True
        ):
            np.testing.assert_allclose(only(result), expected[at], atol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(60)))


def test_a_fixed_size_and_windows(tmp_path, base, settings, calls):
    adapted = save_adapter(tmp_path / "adapter", base, "TOKEN_CLS", 4, target_modules=["value"])
    fixed = Served(tmp_path / "adapter", settings, base, fixed_size=True)
    np.testing.assert_allclose(fixed.outputs(TEXT), expected_outputs(adapted, base, TEXT), atol=2e-4)
    assert calls == [(32, 8)]
    served = Served(tmp_path / "adapter", settings, base)
    item = served.item(TEXTS[5], stride=4)
    *_, (result,) = served.wrapped.steps([item])
    assert only(result).shape == (len(item["input_ids"]), 4)
    np.testing.assert_allclose(only(result)[:48], expected_outputs(adapted, base, TEXTS[5]), atol=2e-4)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_loaded_fine_tune_needs_no_files(serve, tmp_path, base, settings, inline_export, precision):
    first = serve("first", "SEQ_CLS", 3, fields={"engine": "onnx", "precision": precision})
    expected, process, loaded = first.one(TEXT), psutil.Process(), []
    gc.collect()
    descriptors = process.num_fds()
    for number in range(5):
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(number))
        shutil.copy(base / "tokenizer.json", folder)
        shutil.copy(base / "tokenizer_config.json", folder)
        revision = revision_of(folder, base=f"file://{base}", engine="onnx", precision=precision)
        for_worker = loading.fetch(revision, settings, no_files, weights=False)
        loading.warm(processor := loading.load_processor(for_worker))
        for_worker.release_if_read()
        for_infer = loading.fetch(revision, settings, no_files, weights=True)
        loaded.append((for_worker, for_infer, processor, loading.model_factory(for_infer, settings)()))
        assert processor.tokenizer is first.before.tokenizer
    assert process.num_fds() <= descriptors
    (tmp_path / "first/adapter_model.safetensors").write_bytes(b"")
    shutil.rmtree(settings.cache_dir / "downloads")
    assert first.one(TEXT) == expected


def test_a_tokenizer_with_other_settings_is_not_shared(serve, tmp_path, base, settings):
    first = serve("first", "SEQ_CLS", 3)
    shutil.copy(
        base / "tokenizer_config.json", folder := shutil.copytree(tmp_path / "first", tmp_path / "short")
    )
    edit(folder / "tokenizer_config.json", model_max_length=10)
    assert (first.before.tokenizer.limit, Served(folder, settings, base).before.tokenizer.limit) == (48, 10)
