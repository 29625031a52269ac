"""An object detector."""

import inspect
from pathlib import Path

import torch
from transformers import AutoModelForObjectDetection

from batchyard.engines.interface import Tensors
from batchyard.tasks.networks.image_network import ImageNetwork
from batchyard.tasks.networks.pretrained import load_pretrained
from batchyard.tasks.networks.samples import image_samples


class ObjectDetector(ImageNetwork):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self.takes_mask = "pixel_mask" in inspect.signature(model.forward).parameters

    def run(
        self, pixel_values: torch.Tensor, pixel_mask: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        mask = {"pixel_mask": pixel_mask.long()} if pixel_mask is not None and self.takes_mask else {}
        outputs = self.model(pixel_values=pixel_values, **mask, return_dict=True)
        return {"logits": outputs.logits, "boxes": outputs.pred_boxes}


def load(path: Path, trusted: bool, precision: str) -> dict[str, torch.nn.Module]:
    return {"image": ObjectDetector(load_pretrained(AutoModelForObjectDetection, path, trusted, precision))}


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    return {"image": image_samples(path, trusted, masked=True)}
