"""An image classifier."""

from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

from batchyard.engines.interface import Tensors
from batchyard.tasks.networks.image_network import ImageNetwork
from batchyard.tasks.networks.pretrained import load_pretrained
from batchyard.tasks.networks.samples import image_samples


class ImageClassifier(ImageNetwork):
    def run(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.model(pixel_values=pixel_values, return_dict=True).logits}


def load(path: Path, trusted: bool, precision: str) -> dict[str, torch.nn.Module]:
    return {
        "image": ImageClassifier(load_pretrained(AutoModelForImageClassification, path, trusted, precision))
    }


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    return {"image": image_samples(path, trusted)}
