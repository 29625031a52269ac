"""A dense embedder's encoder without its pooling and its head.

It is never exported, so it is not in `tasks/networks`, whose bytes are part of every export's key.
"""

from pathlib import Path

import torch
from torch import Tensor

from batchyard.engines.interface import Tensors
from batchyard.errors import InvalidInput
from batchyard.tasks.networks import sentence_encoder


class UnpooledEncoder(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        if getattr(self.encoder, "is_pooled", False):  # `OnnxWeights` would repeat the text's vector.
            raise InvalidInput("this model's ONNX graph pools its tokens, so it gives no vector for each")
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, return_dict=True)[0]
        return {"embedding": states}


def load(path: Path, trusted: bool, precision: str) -> dict[str, torch.nn.Module]:
    pooled = sentence_encoder.load(path, trusted, precision)["text"]
    return {"text": UnpooledEncoder(pooled.get_submodule("encoder"))}


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    texts = sentence_encoder.samples(path, trusted)["text"]
    return {"text": [{name: each[name] for name in ("input_ids", "attention_mask")} for each in texts]}
