"""Reads a checkpoint's small files directly, because importing transformers takes seconds."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from batchyard.errors import LoadError, describe

ADAPTER_CONFIG = "adapter_config.json"

_POSITIONS_AFTER_PADDING = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod", "camembert", "mpnet"),
    *("longformer", "data2vec-text", "esm", "ibert", "luke", "markuplm", "altclip_text_model"),
}
"""These model types never use their first two positions."""
_UNPADDABLE = {
    *("xlnet", "fnet", "convbert", "funnel", "canine", "mobilebert", "nystromformer", "yoso"),
    *("mra", "reformer", "big_bird", "bigbird_pegasus"),
}
"""These model types read the last position, mix neighbours without the mask, or attend by length."""


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        raise LoadError(f"the checkpoint has no {file.name} in {file.parent}") from None
    except (OSError, ValueError) as error:
        raise LoadError(f"{file} cannot be read: {describe(error)}") from None


def read_config(file: Path, *, required: bool = True) -> dict[str, Any]:
    return _as_object(file, read_json(file) if required or file.exists() else {})


def parse_config(name: str, data: bytes) -> dict[str, Any]:
    try:
        return _as_object(name, json.loads(data))
    except ValueError as error:
        raise LoadError(f"{name} cannot be read: {describe(error)}") from None


def _as_object(name: object, config: object) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise LoadError(f"{name} must hold a JSON object")
    return config


def architecture_of(config: Mapping[str, Any]) -> str:
    """Return the name of the class that saved the checkpoint, or an empty string."""
    return str((config.get("architectures") or [""])[0])


def count_positions(config: dict[str, Any]) -> int | None:
    """Return the most tokens that the network can take, or None if its configuration does not say."""
    # T5's positions are relative, and nothing reads the n_positions in its older checkpoints.
    older = None if "relative_attention_num_buckets" in config else config.get("n_positions")
    positions = config.get("max_position_embeddings") or older or 0
    if config.get("model_type") in _POSITIONS_AFTER_PADDING:
        positions -= 2
    return positions if positions > 0 else None


def is_misled_by_padding(config: dict[str, Any]) -> bool:
    """Return whether padding a text on the right is known to change the network's outputs."""
    rope = str(config.get("rope_parameters") or config.get("rope_scaling"))
    scales_by_length = "dynamic" in rope or "longrope" in rope
    reads_padding = config.get("summary_type") in ("last", "mean")
    return config.get("model_type") in _UNPADDABLE or scales_by_length or reads_padding


def count_embeddings(config: dict[str, Any]) -> tuple[float, float]:
    """Return how many tokens and how many token types have an embedding, or infinity if there is no table."""
    return config.get("vocab_size") or math.inf, config.get("type_vocab_size") or math.inf


def missing_package_error(package: str) -> LoadError:
    return LoadError(f"the checkpoint needs {package}: add `packages: [{package}]` to the model's pool")


@contextmanager
def as_load_error(part: str) -> Iterator[None]:
    """Turn whatever a library raises into a LoadError that names this part of the checkpoint."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        if isinstance(error, ImportError) and "timm" in str(error) and not find_spec("timm"):
            raise missing_package_error("timm") from None
        raise LoadError(f"the checkpoint's {part} cannot be loaded: {describe(error)}") from error
