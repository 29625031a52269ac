"""Whisper's decoding of one window from each of several recordings."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSpeechSeq2Seq, LogitsProcessorList

from batchyard.engines.interface import Tensors
from batchyard.tasks.audio.whisper import DEFAULT_BEAMS, WINDOW_FRAMES, DecodingOptions
from batchyard.tasks.networks.pretrained import load_config, load_pretrained

_SAMPLE_TOKENS = 4


class WhisperNetwork(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        config = model.generation_config
        markers = getattr(config, "lang_to_id", {}) | getattr(config, "task_to_id", {})
        self.names = {token: name for name, token in markers.items()}

    def forward(
        self, features: torch.Tensor, options: torch.Tensor, max_new_tokens: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        """Return the tokens, which begin with the markers of the language and the task.

        `scores` holds each step's highest score, which shows an overflow that the tokens would hide.
        """
        language, task, timestamps, beams = DecodingOptions(*options.tolist())
        highest = []

        def note_highest(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            highest.append(scores.amax())
            return scores

        tokens = self.model.generate(
            features,
            language=self.names.get(language),
            task=self.names.get(task),
            return_timestamps=bool(timestamps),
            num_beams=beams,
            use_cache=True,
            force_unique_generate_call=True,
            logits_processor=LogitsProcessorList([note_highest]),
            **({} if max_new_tokens is None else {"max_new_tokens": int(max_new_tokens)}),
        )
        return {"tokens": tokens, "scores": torch.stack(highest)}


def load(path: Path, trusted: bool, precision: str) -> dict[str, torch.nn.Module]:
    return {"speech": WhisperNetwork(load_pretrained(AutoModelForSpeechSeq2Seq, path, trusted, precision))}


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    """Return one window of noise, of which only the first few tokens are generated."""
    shape = 1, load_config(path, trusted).num_mel_bins, WINDOW_FRAMES
    features = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    options = np.array(DecodingOptions(language=0, task=0, timestamps=0, beams=DEFAULT_BEAMS))
    return {
        "speech": [{"features": features, "options": options, "max_new_tokens": np.array(_SAMPLE_TOKENS)}]
    }
