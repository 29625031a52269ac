"""A speech model that gives the likeliest letter for each moment."""

from pathlib import Path

import torch
from transformers import AutoModelForCTC

from batchyard.tasks.networks.pretrained import load_with_gaps, refuse_gaps


class Speller(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"letters": self.model(input_values=input_values, return_dict=True).logits.argmax(-1)}


def load(path: Path, trusted: bool) -> dict[str, torch.nn.Module]:
    model, lacking = load_with_gaps(AutoModelForCTC, path, trusted)
    refuse_gaps((name for name in lacking if not name.endswith("masked_spec_embed")), ())  # only for training
    return {"speech": Speller(model)}
