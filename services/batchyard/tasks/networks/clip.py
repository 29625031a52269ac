"""The text tower and the image tower of CLIP or SigLIP."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel

from batchyard.engines.interface import Tensors
from batchyard.tasks.networks.image_network import ImageNetwork
from batchyard.tasks.networks.pretrained import load_config, load_pretrained
from batchyard.tasks.networks.samples import image_samples, text_samples
from batchyard.tasks.vision.clip import text_length


class TextTower(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        # Neither model needs the mask: CLIP never looks to the right, and SigLIP was trained with its
        # padding.
        return {"embedding": self.model.get_text_features(input_ids=input_ids).pooler_output}


class ImageTower(ImageNetwork):
    def run(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        scale = self.model.logit_scale.float().exp().reshape(1, 1)
        bias = getattr(self.model, "logit_bias", torch.zeros_like(scale)).float().reshape(1, 1)
        return {
            "embedding": self.model.get_image_features(pixel_values=pixel_values).pooler_output,
            # The scale and the bias turn cosines into logits.
            "scaling": torch.cat([scale, bias], 1).expand(pixel_values.shape[0], 2),
        }


def load(path: Path, trusted: bool, precision: str) -> dict[str, torch.nn.Module]:
    model = load_pretrained(AutoModel, path, trusted, precision, optional=("logit_",))
    return {"text": TextTower(model), "image": ImageTower(model)}


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    config, length = load_config(path, trusted).text_config, text_length(path)
    texts = text_samples(config.vocab_size, length.tokens, fixed=length.fixed)
    if not length.fixed:  # CLIP's vector is the one at the end token, so each sample needs one.
        for sample in texts:
            ends = sample["attention_mask"].sum(axis=1) - 1
            sample["input_ids"][np.arange(len(ends)), ends] = config.eos_token_id
    return {"text": texts, "image": image_samples(path, trusted)}
