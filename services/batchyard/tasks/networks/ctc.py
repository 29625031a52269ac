"""A speech network that gives the likeliest letter for each moment."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCTC

from batchyard.engines.interface import Tensors
from batchyard.tasks.networks.pretrained import load_allowing_missing, refuse_missing


class CtcNetwork(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_values: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the letters, and their logits, which show an overflow that the letters would hide."""
        logits, letters = self.model(input_values=input_values, return_dict=True).logits.max(-1)
        return {"letters": letters, "logits": logits}


def load(path: Path, trusted: bool, precision: str) -> dict[str, torch.nn.Module]:
    model, missing = load_allowing_missing(AutoModelForCTC, path, trusted, precision)
    # masked_spec_embed is used only in training.
    refuse_missing((name for name in missing if not name.endswith("masked_spec_embed")), ())
    return {"speech": CtcNetwork(model)}


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    noise = np.random.default_rng(0).standard_normal((1, 16_000), np.float32)
    return {"speech": [{"input_values": noise}]}
