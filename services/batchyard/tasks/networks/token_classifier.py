"""A transformer that classifies each token of a text."""

from pathlib import Path

import torch
from transformers import AutoModelForTokenClassification

from batchyard.engines.interface import Tensors
from batchyard.tasks.checkpoints.config import count_positions, read_config
from batchyard.tasks.networks.pretrained import load_config, load_pretrained
from batchyard.tasks.networks.samples import text_samples
from batchyard.tasks.networks.text_classifier import TextClassifier


def load(path: Path, trusted: bool, precision: str) -> dict[str, torch.nn.Module]:
    return {
        "text": TextClassifier(load_pretrained(AutoModelForTokenClassification, path, trusted, precision))
    }


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    limit = count_positions(read_config(path / "config.json")) or 512
    return {"text": text_samples(load_config(path, trusted).vocab_size, limit)}
