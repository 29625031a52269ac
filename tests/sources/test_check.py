"""Tests that a source which could not answer fails its check, so that its model never becomes Ready."""

import io
import json
import zipfile

import pytest

from batchyard.errors import LoadError
from tests.checkpoints import some_weights
from tests.sources.helpers import resolve, write

WEIGHTS = some_weights(5000)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90868376\n"
BERT = b'{"architectures": ["BertModel"], "model_type": "bert", "vocab_size": 9}'
SMALL = {"config.json": BERT, "vocab.txt": b"a"}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": "a.safetensors"}}).encode()}
ADAPTER = {"adapter_config.json": b'{"peft_type": "LORA"}'}
MODULES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense")]
WITH_DENSE = {
    "modules.json": json.dumps(
        [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in MODULES]
    ).encode(),
    "1_Pooling/config.json": b'{"pooling_mode": "mean"}',
    "2_Dense/config.json": b'{"in_features": 8, "out_features": 4}',
    "model.safetensors": WEIGHTS,
}


def archive():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as written:
        written.writestr("data.pkl", bytes(5000))
    return data.getvalue()


FAULTS = [
    ({}, "has no weights"),
    ({"tf_model.h5": b"x", "model.fp16.safetensors": WEIGHTS}, "It has model.fp16.safetensors, tf_model.h5"),
    ({"checkpoint-500/model.safetensors": WEIGHTS}, "It has checkpoint-500/model.safetensors"),
    ({"onnx/encoder.onnx": b"x", "onnx/decoder.onnx": b"x"}, "has no weights"),
    ({"model.safetensors": b""}, "model.safetensors is empty"),
    ({"model.safetensors": POINTER}, "model.safetensors is a Git LFS pointer"),
    ({"onnx/model.onnx": POINTER}, "onnx/model.onnx is a Git LFS pointer"),
    ({"model.safetensors": WEIGHTS[:-1]}, "model.safetensors is truncated"),
    ({"model.safetensors": WEIGHTS[:20]}, "model.safetensors is truncated"),
    ({"model.safetensors": archive()}, "model.safetensors is not a safetensors file"),
    ({"pytorch_model.bin": archive()[:-30]}, "pytorch_model.bin is truncated"),
    ({"pytorch_model.bin": b"<html>Sign in</html>"}, "pytorch_model.bin was not saved by torch"),
    (INDEX, "names 'a.safetensors', which the source does not have"),
    (INDEX | {"a.safetensors": WEIGHTS[:-1]}, "a.safetensors is truncated"),
    ({"model.onnx": b"\x08\x08\x12\x02ab\x3a\x80\x01" + bytes(127)}, "model.onnx is truncated"),
    ({"model.onnx": b"\x08\x08", "model.onnx_data": POINTER}, "model.onnx_data is a Git LFS pointer"),
    (ADAPTER | {"model.safetensors": WEIGHTS}, "no adapter_model.safetensors"),
    (ADAPTER | {"adapter_model.safetensors": WEIGHTS}, "names no base model"),
    (WITH_DENSE, "has no weights .* in 2_Dense"),
]
WHOLE = [
    {"model.safetensors": WEIGHTS, "pytorch_model.bin": POINTER},
    {"pytorch_model.bin": archive()},
    INDEX | {"a.safetensors": WEIGHTS},
    WITH_DENSE | {"2_Dense/model.safetensors": WEIGHTS},
]


@pytest.fixture(params=["file", "configmap"])
def check(request, tmp_path, settings):
    def check(files):
        if request.param == "file":
            return resolve(write(tmp_path / "model", SMALL | files), settings, custom=None)
        return resolve("configmap://model@0", settings, lambda _: SMALL | files, custom=None)

    return check


@pytest.mark.parametrize(("files", "message"), FAULTS)
def test_weights_that_cannot_be_used_are_named(check, files, message):
    with pytest.raises(LoadError, match=message):
        check(files)


@pytest.mark.parametrize("files", WHOLE)
def test_whole_weights_pass(check, files):
    assert check(files).task == "feature-extraction"
