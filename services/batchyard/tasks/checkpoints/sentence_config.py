"""Reads how a sentence-transformers checkpoint makes its embeddings. A plain encoder gets defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchyard.errors import LoadError
from batchyard.tasks.checkpoints.config import as_load_error, count_positions, read_config, read_json

_POOLING_FLAGS = {  # The modes' vectors are concatenated in this order.
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class SentenceModule:
    """One entry of modules.json."""

    kind: str
    folder: Path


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
    prompts: dict[str, str]
    default_prompt: str | None
    dimensions: int | None
    similarity: str


def read(path: Path) -> SentenceConfig:
    with as_load_error("sentence-transformers configuration"):
        modules = _read_modules(path)
        encoder = modules[0].folder if modules else path
        pooling = read_config(modules[1].folder / "config.json") if modules else {}
        normalizes = bool(modules) and modules[-1].kind == "Normalize"
        text = read_config(encoder / "sentence_bert_config.json", required=False)
        overall = read_config(path / "config_sentence_transformers.json", required=False)
        return SentenceConfig(
            encoder=encoder,
            pooling=_pooling_modes(pooling),
            pools_prompt=pooling.get("include_prompt", True),
            head=tuple(modules[2 : -1 if normalizes else None]),
            normalizes=normalizes,
            max_length=text.get("max_seq_length"),
            positions=count_positions(read_config(encoder / "config.json")),
            lower_case=text.get("do_lower_case", False),
            prompts={name: prompt or "" for name, prompt in (overall.get("prompts") or {}).items()},
            default_prompt=overall.get("default_prompt_name"),
            dimensions=overall.get("truncate_dim"),
            similarity=overall.get("similarity_fn_name") or "cosine",
        )


def _read_modules(path: Path) -> list[SentenceModule]:
    if not (path / "modules.json").exists():
        return []
    modules = read_json(path / "modules.json")
    return [
        SentenceModule(kind, path / each["path"])
        for kind, each in zip(module_kinds(modules), modules, strict=True)
    ]


def module_kinds(modules: list[dict[str, Any]]) -> list[str]:
    """Return the kind of each entry of modules.json. Raises LoadError unless they are all built in."""
    # The library has moved its classes between versions, but kept their names.
    kinds = [
        name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        for name in (module["type"] for module in modules)
    ]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise LoadError(
            f"the checkpoint's modules are {', '.join(kinds)}, but only Transformer and Pooling, then Dense"
            " or Normalize, are built in: serve it as a custom model (spec.custom)"
        )
    return kinds


def _pooling_modes(config: dict[str, Any]) -> tuple[str, ...]:
    modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := set(modes) - set(_POOLING_FLAGS.values()):
        raise LoadError(f"the checkpoint's pooling mode {unknown.pop()!r} is not built in")
    return tuple(modes)
