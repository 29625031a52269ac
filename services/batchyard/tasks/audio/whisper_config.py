"""Reads what governs Whisper's answer from a checkpoint's configuration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from batchyard.engines.footprint import WIDTHS
from batchyard.errors import LoadError
from batchyard.tasks.audio.speech_recognition import read_extractor_config
from batchyard.tasks.checkpoints.config import read_config

FRAME_SECONDS = 0.01
FRAMES_PER_TIMESTAMP = 2
DEFAULT_BEAMS, MAX_BEAMS = 5, 10
DEFAULT_NEW_TOKENS = 256
"""What transformers' pipeline generates for a window, if the checkpoint sets no length."""


class DecodingOptions(NamedTuple):
    """How to decode a window. Windows can share a call only if their options are equal.

    `language` and `task` are token ids, or 0 to let the model choose.
    """

    language: int
    task: int
    timestamps: int
    beams: int
    millitemperature: int = 0
    """The sampling temperature in thousandths, or 0 to search for the likeliest text."""


def read_generation(folder: Path) -> dict[str, Any]:
    config = read_config(folder / "generation_config.json", required=False)
    if not {"eos_token_id", "no_timestamps_token_id"} <= config.keys():
        raise LoadError(
            "the checkpoint's generation_config.json is missing, or too old to name the timestamp tokens:"
            " copy that of the Whisper model that it was tuned from"
        )
    return config


def window_frames(folder: Path) -> int:
    """Return how many frames the encoder takes. That is 30 s, but some checkpoints are tuned for less."""
    return FRAMES_PER_TIMESTAMP * int(read_config(folder / "config.json").get("max_source_positions", 1500))


def beam_bytes(config: Mapping[str, Any], precision: str) -> int:
    """Return the size of one beam's attention cache, which has a key and a value by layer and position."""
    positions = config.get("max_source_positions", 1500) + config.get("max_target_positions", 448)
    return int(2 * config["decoder_layers"] * positions * config["d_model"] * WIDTHS[precision])


def unapplied_setting(folder: Path) -> str | None:
    """Return a setting that is not applied as transformers would. Raises LoadError if it changes the text."""
    generation, extractor = read_generation(folder), read_extractor_config(folder)
    for name in ("logprob_threshold", "no_speech_threshold", "stop_strings"):
        if generation.get(name) is not None:
            raise LoadError(
                f"generation_config.json sets {name}, with which transformers' pipeline fails too: remove it"
            )
    frame = extractor.get("hop_length", 160) / extractor.get("sampling_rate", 16_000)
    seconds = window_frames(folder) * FRAME_SECONDS
    if frame != FRAME_SECONDS or abs(extractor.get("chunk_length", 30) - seconds) > FRAME_SECONDS / 2:
        raise LoadError(
            f"the feature extractor's chunk_length and hop_length must give windows of {seconds:g} s,"
            " in frames of 10 ms, to fit max_source_positions in config.json"
        )
    if generation.get("return_timestamps") == "word":
        return "generation_config.json asks for a timestamp for each word, but each segment gets one"
    for name in ("max_time", "force_unique_generate_call"):
        if generation.get(name):
            return f"generation_config.json sets {name}, which is ignored because it would cut transcripts"
    return None
