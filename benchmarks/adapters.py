"""Writes LoRA adapters as PEFT saves them, with random weights in place of trained ones.

Each adapter's weights have a seed of their own, so an answer shows which adapter gave it.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from benchmarks import hub, stand_ins
from benchmarks.checkpoints import MINILM

WEIGHTS, BASE_WEIGHTS = "adapter_model.safetensors", "model.safetensors"
SCALE = 2
"""Every adapter's `lora_alpha` divided by its rank."""
STRENGTH = 0.3
"""The size of an adapter's change to a matrix, relative to that matrix."""

_PREFIX = "base_model.model."

Weights = dict[str, NDArray[np.float32]]


class Lora(NamedTuple):
    """The shape of an adapter of a BERT."""

    rank: int = 8
    targets: tuple[str, ...] = ("query", "value")
    labels: int = 0
    """The size of a text classifier's head, or 0 for an embedder."""


def of_minilm(count: int) -> list[Path]:
    """Return the folders of embedders at rank 8 on query and value, which name MiniLM as their base."""
    return of_base(hub.folder(MINILM), [Lora()] * count, MINILM)


def of_base(base: Path, shapes: Sequence[Lora], base_name: str = "") -> list[Path]:
    """Return a folder for each shape. Their configs give `base_name` as the base, or else its path."""
    folder = stand_ins.built(_adapters, base, base_name or str(base), tuple(shapes))
    return [folder / str(number) for number in range(len(shapes))]


def size(folders: Sequence[Path]) -> int:
    return sum(file.stat().st_size for folder in folders for file in folder.iterdir())


def merge(base: Path, adapter: Path, folder: Path) -> None:
    """Write the full checkpoint that an embedder's adapter stands for."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns(BASE_WEIGHTS))
    weights, factors = map(safetensors.numpy.load_file, (base / BASE_WEIGHTS, adapter / WEIGHTS))
    for name in weights:
        layer = _PREFIX + name.removesuffix(".weight")
        if (a := factors.get(f"{layer}.lora_A.weight")) is not None:
            weights[name] = weights[name] + SCALE * factors[f"{layer}.lora_B.weight"] @ a
    safetensors.numpy.save_file(weights, folder / BASE_WEIGHTS, {"format": "pt"})


def link(checkpoint: Path, folder: Path) -> None:
    """Copy a checkpoint as hard links, which take no room on the disk."""
    shutil.copytree(checkpoint, folder, copy_function=os.link)


def _adapters(folder: Path, base: Path, base_name: str, shapes: Sequence[Lora]) -> None:
    from peft import LoraConfig

    matrices = {
        name.removesuffix(".weight"): (*tensor.shape, float(tensor.std()))
        for name, tensor in safetensors.numpy.load_file(base / BASE_WEIGHTS).items()
        if name.startswith("encoder.") and tensor.ndim == 2
    }
    for number, shape in enumerate(shapes):
        config = LoraConfig(
            task_type="SEQ_CLS" if shape.labels else "FEATURE_EXTRACTION",
            base_model_name_or_path=base_name,
            inference_mode=True,
            r=shape.rank,
            lora_alpha=SCALE * shape.rank,
            target_modules=list(shape.targets),
            modules_to_save=["classifier", "score"] if shape.labels else None,
        )
        config.save_pretrained(str(own := folder / str(number)))
        safetensors.numpy.save_file(_random_weights(matrices, shape, number), own / WEIGHTS, {"format": "pt"})


def _random_weights(matrices: dict[str, tuple[int, int, float]], shape: Lora, seed: int) -> Weights:
    """Return an adapter's tensors. `matrices` has each base layer's outputs, inputs and deviation."""
    draws, weights = np.random.default_rng(seed), Weights()

    def normal(deviation: float, *sizes: int) -> NDArray[np.float32]:
        return deviation * draws.standard_normal(sizes, np.float32)

    for name, (outputs, inputs, deviation) in sorted(matrices.items()):
        if name.endswith(tuple(f".{target}" for target in shape.targets)):
            layer = f"{_PREFIX}{'bert.' if shape.labels else ''}{name}"
            weights[f"{layer}.lora_A.weight"] = normal(shape.rank**-0.5, shape.rank, inputs)
            weights[f"{layer}.lora_B.weight"] = normal(STRENGTH * deviation / SCALE, outputs, shape.rank)
    if shape.labels:
        width = matrices["encoder.layer.0.attention.self.query"][1]
        weights[f"{_PREFIX}classifier.weight"] = normal(width**-0.5, shape.labels, width)
        weights[f"{_PREFIX}classifier.bias"] = normal(0.1, shape.labels)
    return weights
