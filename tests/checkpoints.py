"""Helpers for the tasks' tests: photos, tiny random checkpoints, and a model's three stages in one process.

torch and transformers are imported only by the helpers that need them.
"""

import io
import json
import string
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from batchyard import Item, Request
from batchyard.messages import Revision
from batchyard.settings import Settings
from batchyard.tasks import loading

WORDS = ["the", "cat", "dog", "sat", "on", "a", "mat", "query", "passage", ":", "The", "Cat"]
TEXTS = [
    "the cat sat on the mat",
    "a",
    "",
    "The Cat sat on a dog",
    "the dog sat " * 9,
    "a cat on a mat " * 200,
]
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def picture(name: str = "chelsea") -> Image.Image:
    """Return one of scikit-image's photos: `chelsea` (a cat), `coffee`, `rocket`, `astronaut` or `camera`."""
    import skimage.data

    return Image.fromarray(getattr(skimage.data, name)())


def encoded(image: Image.Image, format: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def photo(name: str = "chelsea", format: str = "JPEG") -> bytes:
    return encoded(picture(name), format)


def write_json(file: Path, value) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value))


def some_weights(size: int = 64) -> bytes:
    """Return a whole safetensors file that belongs to no network."""
    return safetensors.numpy.save({"weight": np.arange(size, dtype=np.uint8)})


def tiny_encoder(folder: Path, architecture: str = "BertModel", seed: int = 0, **more) -> Path:
    """Save a cased BERT of 16 dimensions that knows `WORDS` and takes 48 tokens."""
    import torch
    import transformers

    torch.manual_seed(seed)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = transformers.BertConfig(
        vocab_size=len(tokens), max_position_embeddings=48, initializer_range=0.5, **_TOWER, **more
    )
    getattr(transformers, architecture)(config).save_pretrained(folder)
    vocabulary = {token: at for at, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


def tiny_classifier(folder: Path, labels: int = 7, **config) -> Path:
    import torch
    import transformers

    torch.manual_seed(0)
    names = {at: f"class {at}" for at in range(labels)}
    vit = transformers.ViTConfig(image_size=32, id2label=names, initializer_range=0.3, **_TOWER, **config)
    transformers.ViTForImageClassification(vit).save_pretrained(folder)
    write_json(folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": 32})
    return folder


def tiny_clip(folder: Path) -> Path:
    import torch
    import transformers

    torch.manual_seed(0)
    letters = string.ascii_lowercase
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    ends = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = transformers.CLIPConfig(
        text_config={"vocab_size": len(tokens), **ends, **_TOWER},
        vision_config={"image_size": 32, "patch_size": 16, **_TOWER},
        projection_dim=8,
    )
    transformers.CLIPModel(config).save_pretrained(folder)
    vocabulary = {token: at for at, token in enumerate(tokens)}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    resizing = {"image_processor_type": "CLIPImageProcessor", "size": 32, "crop_size": 32}
    write_json(folder / "preprocessor_config.json", resizing)
    return folder


def revision_of(source: Path | str, **fields) -> Revision:
    source = f"file://{source}" if isinstance(source, Path) else source
    usual = {"id": "first", "task": None, "engine": "torch", "precision": "auto", "custom": None}
    return Revision(model="tested", pool="tested", source=source, max_batch=32, **usual | fields)


def no_files(source: str):
    raise AssertionError(f"{source} is not a ConfigMap")


def load_model(revision: Revision, settings: Settings):
    return loading.model_factory(loading.fetch(revision, settings, no_files, weights=True), settings)()


def load_processor(revision: Revision, settings: Settings):
    return loading.load_processor(loading.fetch(revision, settings, no_files, weights=False))


class Pipeline:
    """Calls a revision's processor and model as the stages do."""

    def __init__(self, source: Path | str, settings: Settings, is_base: bool = False, **fields) -> None:
        revision = revision_of(source, **fields)
        self.checked = loading.resolve(revision, settings, no_files)
        revision = msgspec.structs.replace(revision, base=self.checked.base or msgspec.UNSET)
        self.fetched = loading.fetch(revision, settings, no_files, weights=True, is_base=is_base)
        self.model = loading.model_factory(self.fetched, settings)()
        self.before, self.after = load_processor(revision, settings), load_processor(revision, settings)
        loading.warm(self.before)

    def batch(self, inputs, **parameters) -> list:
        requests = [Request(each, parameters) for each in inputs]
        items = [Item(_read_only(self.before.preprocess(request)), parameters) for request in requests]
        answers = [
            self.after.postprocess(Request(None, parameters, request.state), _read_only(outputs))
            for request, outputs in zip(requests, self.model.predict(items), strict=True)
        ]
        return [each.tolist() if isinstance(each, np.ndarray) else each for each in answers]

    def one(self, sent, **parameters):
        return self.batch([sent], **parameters)[0]

    def alone_and_together(self, inputs, **parameters) -> list[list]:
        return [[self.one(each, **parameters) for each in inputs], self.batch(inputs, **parameters)]


def _read_only(tensors):
    arrays = {name: np.array(tensor) for name, tensor in tensors.items()}
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def least_cosine(found, expected) -> float:
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    return float(((found * expected).sum(axis=1) / lengths).min())


def assert_same(found, expected) -> float:
    """Check that labels and spans are equal, scores are within 0.001, and boxes are within a pixel.

    Returns the largest difference between scores.
    """
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        assert found.get("box") == pytest.approx(expected.get("box"), abs=1)
        return max(assert_same(found[key], expected[key]) for key in expected.keys() - {"box"})
    if isinstance(expected, list):
        return max((assert_same(*pair) for pair in zip(found, expected, strict=True)), default=0)
    if isinstance(expected, float | np.floating):
        assert found == pytest.approx(expected, abs=0.001)
        return abs(found - expected)
    assert found == expected
    return 0
