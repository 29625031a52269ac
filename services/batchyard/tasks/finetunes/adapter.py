"""Sorts an adapter's tensors into the encoder's factors and the head's weights, and checks that they fit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from batchyard.errors import LoadError
from batchyard.sources.file_filter import ADAPTER_FILES
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG, read_config
from batchyard.tasks.finetunes.adapter_config import MERGE, AdapterConfig
from batchyard.tasks.finetunes.architectures import Architecture, Config, is_in_a_head
from batchyard.tasks.finetunes.tensor_files import Array, Weights, require_finite

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_VARIANT_TENSOR = re.compile(
    r"\.(lora_embedding_[AB]|lora_magnitude_vector|lora_B\.bias|trainable_tokens_delta)"
)
_OUTPUT_LAYER = re.compile(r"(classifier|score|classifier\.out_proj|classification_head\.out_proj)\.weight")
_SENTENCE_MODULE_PREFIXES = ("0.model.", "0.auto_model.")
_SET_THE_BASE = "set spec.base to the checkpoint that it was trained on"


class LowRank(NamedTuple):
    """The saved names of one module's two factors, and the scale of their product."""

    down: str
    up: str
    scale: float


@dataclass
class AdapterParts:
    """What an adapter changes, by the plain name of each module or tensor."""

    encoder_factors: dict[str, LowRank] = field(default_factory=dict)
    head_factors: dict[str, LowRank] = field(default_factory=dict)
    head_tensors: dict[str, str] = field(default_factory=dict)
    """The saved name of each tensor that replaces one of the base's."""
    reason_to_run_alone: str | None = None


@dataclass(frozen=True)
class Adapter:
    config: AdapterConfig
    file: Path
    weights: Weights

    @classmethod
    def open(cls, folder: Path) -> Self:
        config = AdapterConfig(read_config(folder / ADAPTER_CONFIG))
        if not (file := next((folder / each for each in ADAPTER_FILES if (folder / each).is_file()), None)):
            raise LoadError(f"the source has {ADAPTER_CONFIG}, but no {ADAPTER_FILES[0]}")
        weights = Weights([file])
        if any(_unwrapped(each).startswith(_SENTENCE_MODULE_PREFIXES) for each in weights.shapes):
            raise LoadError(
                "the adapter was made by get_peft_model() around a whole SentenceTransformer, so its names"
                " are not those of its base: train it with the model's add_adapter(), and save that model"
            )
        return cls(config, file, weights)

    @property
    def label_count(self) -> int | None:
        """The number of outputs of the classifier that the adapter brings, if it brings one."""
        shapes = self.weights.shapes
        return next((shapes[each][0] for each in shapes if _OUTPUT_LAYER.fullmatch(_unwrapped(each))), None)

    @property
    def has_only_factors(self) -> bool:
        return all(map(_FACTOR.fullmatch, self.weights.shapes))

    def has_prefix(self, prefix: str) -> bool:
        return any(_unwrapped(each).startswith(f"{prefix}.") for each in self.weights.shapes)

    def parts(self, architecture: Architecture, base_config: Config) -> AdapterParts:
        """Account for every tensor. Raises LoadError for one that is missing, or has no place in the base."""
        parts, sizes = AdapterParts(), architecture.linear_sizes(base_config)
        for saved in self.weights.shapes:
            factor = _FACTOR.fullmatch(saved)
            name = architecture.plain_name(_unwrapped(factor[1] if factor else saved))
            is_in_layers = name.startswith(f"{architecture.layers}.")
            if factor and name in sizes:
                self._add_factors(parts.encoder_factors, name, factor[1], sizes[name])
            elif factor and is_in_a_head(name):
                self._add_factors(parts.head_factors, name, factor[1], None)
            elif is_in_a_head(name) and not _VARIANT_TENSOR.search(saved):
                parts.head_tensors[name] = saved
            elif is_in_a_head(name) or (architecture.is_in_encoder(name) and not (factor and is_in_layers)):
                _check_vocabulary(name, self.weights.shapes[saved], base_config)
                reason = (
                    f"the adapter changes {name[:200]}, which is not a low-rank sum in the encoder's layers"
                )
                parts.reason_to_run_alone = parts.reason_to_run_alone or reason
            else:
                raise LoadError(
                    f"the adapter does not fit its base: it has {_unwrapped(saved)[:200]}, and the base, a"
                    f" {base_config['model_type']} model, has no such module: {_SET_THE_BASE}"
                )
        self._check_targets(parts, architecture, sizes)
        return parts

    def read_factors(self, low_rank: LowRank) -> tuple[Array, Array]:
        """Return matrices A and B for which the module adds `x @ A @ B` to its output."""
        down, up = self.weights.read_finite(low_rank.down), self.weights.read(low_rank.up)
        with np.errstate(all="ignore"):
            scaled = np.multiply(up.T, np.float32(low_rank.scale), order="C")
        return np.ascontiguousarray(down.T), require_finite(scaled, low_rank.up)

    def _add_factors(
        self, found: dict[str, LowRank], name: str, saved: str, sizes: tuple[int, int] | None
    ) -> None:
        down, up = f"{saved}.lora_A.weight", f"{saved}.lora_B.weight"
        if name in found:
            if found[name].down != down:
                raise LoadError(
                    f"{self.file.name} has two sets of factors for {name}: save one adapter in it"
                )
            return
        module, shapes = _unwrapped(saved), self.weights.shapes
        a, b = shapes.get(down, ()), shapes.get(up, ())
        if len(a) != 2 or len(b) != 2 or a[0] != b[1] or not a[0]:
            raise LoadError(f"{self.file.name} has no matching lora_A and lora_B for {module}: save it again")
        if sizes and (a[1], b[0]) != sizes:
            raise LoadError(
                f"the adapter does not fit its base: its {module} maps {a[1]} values to {b[0]}, and the"
                f" base's maps {sizes[0]} to {sizes[1]}: {_SET_THE_BASE}"
            )
        if not sizes and not (self.config.targets(module) or self.config.targets(name)):
            raise self._not_targeted(module)
        found[name] = LowRank(down, up, self.config.scale(module, a[0]))

    def _check_targets(self, parts: AdapterParts, architecture: Architecture, linears: Iterable[str]) -> None:
        """Raise LoadError unless the encoder's factors are for exactly the modules that the settings select.

        The settings match the names that the modules had in training, which may have had the encoder's
        prefix, and may have been those of transformers 4. One way of naming them must fit.
        """
        saved, prefix = parts.encoder_factors, f"{architecture.prefix}."
        prefixes = [prefix] if self.has_prefix(architecture.prefix) else [""] if saved else [prefix, ""]
        modules = [{name: name for name in linears}]
        if architecture.old_names:
            modules.append({name: architecture.old_name(name) for name in modules[0]})
        namings = [{name: start + each[name] for name in each} for start in prefixes for each in modules]
        surplus, missing = list[str](), list[str]()
        for naming in namings:
            if extra := next((name for name in saved if not self.config.targets(naming[name])), None):
                surplus.append(_unwrapped(saved[extra].down).removesuffix(".lora_A.weight"))
                continue
            absent = (module for name, module in naming.items() if name not in saved)
            if lacking := next(filter(self.config.needs_factors, absent), None):
                missing.append(lacking)
            elif saved or parts.head_factors or parts.reason_to_run_alone:
                return
        if surplus and not missing:
            raise self._not_targeted(surplus[0])
        which = f"{missing[0]}, which" if missing else "any module that"
        raise LoadError(
            f"{self.file.name} has no factors for {which} {ADAPTER_CONFIG} targets:"
            f" {_SET_THE_BASE}, or save the adapter again"
        )

    def _not_targeted(self, module: str) -> LoadError:
        return LoadError(
            f"{self.file.name} has factors for {module}, which is not among the target_modules of"
            f" {ADAPTER_CONFIG}, or is excluded there: copy both files from the same training run"
        )


def _unwrapped(saved: str) -> str:
    """Return the name that a tensor or a module had before PEFT wrapped it."""
    return saved.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".")


def _check_vocabulary(name: str, shape: tuple[int, ...], base_config: Config) -> None:
    tokens = base_config.get("vocab_size")
    if name.endswith(("word_embeddings.weight", "tok_embeddings.weight")) and tokens and shape[0] != tokens:
        raise LoadError(
            f"the adapter has embeddings for {shape[0]} tokens, and its base for {tokens}: {MERGE}"
        )
