"""Reads how a checkpoint on the fast path makes its embeddings. A plain one gets the library's defaults.

`sentence_support` decides whether this covers everything that a checkpoint says.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchyard.tasks.checkpoints.config import architecture_of, as_load_error, count_positions, read_config
from batchyard.tasks.checkpoints.sentence_modules import SentenceModule, read_modules

POOLING_FLAGS = {  # The modes' vectors are concatenated in this order.
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class SentenceConfig:
    encoder: Path
    pooling: tuple[str, ...]
    pools_prompt: bool
    head: tuple[SentenceModule, ...]
    """The modules that follow the pooling, except for a final Normalize."""
    normalizes: bool
    max_length: int | None
    positions: int | None
    """The most tokens that the encoder can take."""
    lower_case: bool


def read(path: Path) -> SentenceConfig:
    with as_load_error("sentence-transformers configuration"):
        modules = read_modules(path)
        encoder = modules[0].folder if modules else path
        config = read_config(encoder / "config.json")
        pooling = read_config(modules[1].folder / "config.json") if modules else _default_pooling(config)
        normalizes = bool(modules) and modules[-1].kind == "Normalize"
        text = modules[0].config if modules else {}
        return SentenceConfig(
            encoder=encoder,
            pooling=_pooling_modes(pooling),
            pools_prompt=pooling.get("include_prompt", True),
            head=tuple(modules[2 : -1 if normalizes else None]),
            normalizes=normalizes,
            max_length=text.get("max_seq_length"),
            positions=count_positions(config),
            lower_case=text.get("do_lower_case", False),
        )


def is_causal_lm(config: dict[str, Any]) -> bool:
    return architecture_of(config).endswith("ForCausalLM")


def _default_pooling(config: dict[str, Any]) -> dict[str, Any]:
    """In a causal language model, only the last token has seen the whole text."""
    return {"pooling_mode": "lasttoken" if is_causal_lm(config) and config.get("is_causal", True) else "mean"}


def _pooling_modes(config: dict[str, Any]) -> tuple[str, ...]:
    modes = config.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)]
    return (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])
