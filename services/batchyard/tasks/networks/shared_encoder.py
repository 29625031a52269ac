"""A base's encoder that adds other low-rank factors for each row, so that one call serves many fine-tunes.

The factors are inputs and not weights, so one export serves every adapter of the base.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModel

from batchyard.engines.interface import Tensors
from batchyard.tasks.checkpoints.config import count_positions, read_config
from batchyard.tasks.finetunes import architectures
from batchyard.tasks.finetunes.encoder import HIDDEN_STATES
from batchyard.tasks.finetunes.factors import input_names
from batchyard.tasks.networks.pretrained import load_pretrained
from batchyard.tasks.networks.samples import text_samples

_MODEL_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "pixel_values")
_IMAGES_PER_SAMPLE = (2, 1, 3)


class LowRankEncoder(torch.nn.Module):
    """Keeps a call's factors where its hooks find them. The engines run one call of a network at a time."""

    def __init__(self, model: Any, linears: list[str]) -> None:
        super().__init__()
        self.model: Any = model
        self._factors: dict[str, Tensor] = {}
        for number, name in enumerate(linears):
            hook = partial(_add_product, self._factors, *input_names(number))
            model.get_submodule(name).register_forward_hook(hook)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        self._factors.update(inputs)
        try:
            states = self.model(**{name: inputs[name] for name in _MODEL_INPUTS if name in inputs})[0]
        finally:
            self._factors.clear()
        # The engines disagree about padding, which would fail an export's check.
        if "attention_mask" in inputs:
            states = states * inputs["attention_mask"].unsqueeze(2).to(states.dtype)
        return {HIDDEN_STATES: states}


def _add_product(
    factors: dict[str, Tensor], a: str, b: str, _: torch.nn.Module, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    return output + torch.bmm(torch.bmm(inputs[0], factors[a]), factors[b]) if a in factors else output


def load(path: Path, trusted: bool, precision: str) -> dict[str, torch.nn.Module]:
    config = read_config(path / "config.json")
    architecture = architectures.ARCHITECTURES[config["model_type"]]
    model = load_pretrained(AutoModel, path, trusted, precision, ("pooler.",))
    model.pooler = None  # It is a part of each head.
    network = LowRankEncoder(model, list(architecture.linear_sizes(config)))
    return {"image" if architecture.takes_images else "text": network}


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    config, random = read_config(path / "config.json"), np.random.default_rng(0)
    architecture = architectures.ARCHITECTURES[config["model_type"]]
    settings = architecture.settings(config)
    calls: list[Tensors]
    if architecture.takes_images:
        shape = architectures.image_shape(architecture, config)
        calls = [{"pixel_values": random.random((count, *shape), np.float32)} for count in _IMAGES_PER_SAMPLE]
    else:
        calls = text_samples(settings["vocab_size"], count_positions(config) or 510)
    for call in calls if architecture.takes_token_types else ():
        late = call["attention_mask"].cumsum(axis=1) > 2
        call["token_type_ids"] = late * call["attention_mask"] * (settings["type_vocab_size"] - 1)
    _add_factors(calls, list(architecture.linear_sizes(config).values()), random)
    return {"image" if architecture.takes_images else "text": calls}


def _add_factors(calls: list[Tensors], sizes: list[tuple[int, int]], random: np.random.Generator) -> None:
    """Give each module another series of ranks, since the export ties together axes that always agree.

    After the traced call, the ranks are the digits of the module's number. Many are 0, as they are in use.
    """
    radix = math.ceil(len(sizes) ** (1 / (len(calls) - 1))) + 1
    for at, call in enumerate(calls):
        rows = len(next(iter(call.values())))
        for number, (inputs, outputs) in enumerate(sizes):
            rank, (a, b) = number // radix ** (at - 1) % radix if at else radix, input_names(number)
            call[a] = random.standard_normal((rows, inputs, rank), np.float32) / math.sqrt(inputs)
            call[b] = random.standard_normal((rows, rank, outputs), np.float32) / 50
