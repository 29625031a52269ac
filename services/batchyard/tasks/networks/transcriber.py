"""Whisper, for one window of each of several recordings."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSpeechSeq2Seq

from batchyard.tasks.networks.pretrained import load_pretrained
from batchyard.tasks.whisper import Options


class Transcriber(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        config = model.generation_config
        markers = getattr(config, "lang_to_id", {}) | getattr(config, "task_to_id", {})
        self.names = {token: name for name, token in markers.items()}

    def forward(self, features: torch.Tensor, options: torch.Tensor) -> dict[str, torch.Tensor]:
        """The tokens begin with the markers of the language and the task."""
        language, task, timestamps, beams = Options(*options.tolist())
        tokens = self.model.generate(
            features,
            language=self.names.get(language),
            task=self.names.get(task),
            return_timestamps=bool(timestamps),
            num_beams=beams,
            use_cache=True,
            force_unique_generate_call=True,
        )
        return {"tokens": tokens}


def load(path: Path, trusted: bool) -> dict[str, torch.nn.Module]:
    return {"speech": Transcriber(load_pretrained(AutoModelForSpeechSeq2Seq, path, trusted))}
