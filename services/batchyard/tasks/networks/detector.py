"""An object detector."""

from pathlib import Path

import torch
from transformers import AutoModelForObjectDetection

from batchyard.engines.interface import Tensors
from batchyard.tasks.networks.pretrained import load_pretrained
from batchyard.tasks.networks.samples import image_samples


class Detector(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.model(pixel_values=pixel_values, return_dict=True)
        return {"logits": outputs.logits, "boxes": outputs.pred_boxes}


def load(path: Path, trusted: bool) -> dict[str, torch.nn.Module]:
    return {"image": Detector(load_pretrained(AutoModelForObjectDetection, path, trusted))}


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    return {"image": image_samples(path, trusted)}
