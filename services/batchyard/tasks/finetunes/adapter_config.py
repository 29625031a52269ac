"""Decides what adapter_config.json allows: sharing the base, running alone on PEFT, or nothing.

Every key is either understood or must be unset, so that a variant which PEFT adds later is refused, and is
never served as plain LoRA.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from batchyard.errors import LoadError
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG

MERGE = "merge it into its base with PEFT's merge_and_unload(), and serve the result without spec.base"

_UNDERSTOOD = frozenset(
    {"peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "init_lora_weights"}
    | {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"}
    # These choose the modules, and the saved tensors must agree with them.
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
    | {"ensure_weight_tying"}
    # This says how the base stores a weight. The factors are stored alike either way.
    | {"fan_in_fan_out"}
    # These matter only in training, or only with another setting.
    | {"peft_version", "inference_mode", "lora_dropout", "runtime_config", "merge_weights"}
    | {"eva_config", "corda_config", "loftq_config", "megatron_core", "qalora_group_size"}
)
_NOT_A_PLAIN_SUM = {
    "use_dora": "the adapter uses DoRA (use_dora)",
    "lora_bias": "the adapter's factors have biases (lora_bias)",
    "trainable_token_indices": "the adapter trains token embeddings (trainable_token_indices)",
}
_PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "nora", "mica")
_CHANGES_THE_BASE = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "astra": "Astra",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FIRST_HUB_MODELS = {
    r"bert-(base|large)-(multilingual-|german-)?(cased|uncased|chinese)": "google-bert",
    r"(xlm-)?roberta-(base|large)": "FacebookAI",
    r"distilbert-base-(multilingual-|german-)?(cased|uncased)|distilroberta-base": "distilbert",
    r"albert-(base|x*large)-v[12]": "albert",
    r"camembert-base": "almanach",
}
"""The organisations of the models that are still known by ids which have none."""
_HUB_REF = re.compile(r"[\w./-]+")


class AdapterConfig:
    """The settings in one adapter_config.json."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        """Check the settings. Raises LoadError for an adapter that cannot be served at all."""
        self.saved = saved
        _check_method(saved)
        _check_initialization(str(saved.get("init_lora_weights", True)).lower())
        for key, value in saved.items():
            if value and key not in _UNDERSTOOD and key not in _NOT_A_PLAIN_SUM:
                raise LoadError(f"{ADAPTER_CONFIG} sets {key[:80]}, which is not supported: {MERGE}")

    @property
    def reason_to_run_alone(self) -> str | None:
        """The setting that makes the adapter more than a low-rank sum, as a sentence, or None."""
        if (bias := self.saved.get("bias") or "none") != "none":
            return f"the adapter trains the base's biases (bias is {str(bias)[:80]})"
        return next((reason for key, reason in _NOT_A_PLAIN_SUM.items() if self.saved.get(key)), None)

    @property
    def modules_to_save(self) -> list[str]:
        return list(self.saved.get("modules_to_save") or ())

    def scale(self, module: str, rank: int) -> float:
        """Return the number by which a module's product is multiplied. `rank` is that of its tensors."""
        stated = self._setting(module, "rank_pattern", "r")
        if stated != rank:
            raise LoadError(
                f"{ADAPTER_CONFIG} gives {module} the rank {repr(stated)[:20]}, but its weights have the"
                f" rank {rank}: copy both files from the same training run"
            )
        alpha = self._setting(module, "alpha_pattern", "lora_alpha")
        if not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise LoadError(
                f"{ADAPTER_CONFIG} gives {module} the alpha {str(alpha)[:20]!r}: set it to a number"
            )
        return alpha / (math.sqrt(rank) if self.saved.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        """Return whether the settings select a Linear module, by PEFT's rules. It loads no other factors."""
        targets = self.saved.get("target_modules")
        if _matches(self.saved.get("exclude_modules") or (), module):
            return False
        if not targets or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return True
        if not _matches(targets, module):
            return False
        return isinstance(targets, str) or module in targets or self._is_in_chosen_layers(module)

    def needs_factors(self, module: str) -> bool:
        """Return whether PEFT would have saved factors for a Linear module."""
        if not self.saved.get("target_modules") or not self.targets(module):
            return False
        return not any(re.match(rf"(^|.*\.){each}($|\.)", module) for each in self.modules_to_save)

    def _is_in_chosen_layers(self, module: str) -> bool:
        layers, patterns = self.saved.get("layers_to_transform"), self.saved.get("layers_pattern")
        if layers in (None, []):
            return True
        patterns = [patterns] if patterns and isinstance(patterns, str) else patterns or []
        for start in [rf"(?:^|.*?\.){each}" for each in patterns] or [r".*?\.[^.]*"]:
            if match := re.match(rf"{start}\.(?P<layer>\d+)\.", module):
                return int(match["layer"]) in (layers if isinstance(layers, list) else [layers])
        return False

    def _setting(self, module: str, patterns: str, default: str) -> Any:
        for pattern, value in (self.saved.get(patterns) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return value
        return self.saved.get(default, 8)


def named_base(saved: Mapping[str, Any]) -> str:
    """Return the `hf://` source of the base that an adapter names. Raises LoadError if it names none."""
    name, ref = saved.get("base_model_name_or_path"), saved.get("revision")
    advice = "set spec.base to the checkpoint that it was trained on, such as hf://ORG/NAME"
    if not name:
        raise LoadError(f"the source is a PEFT adapter whose {ADAPTER_CONFIG} names no base model: {advice}")
    owners = (owner for pattern, owner in _FIRST_HUB_MODELS.items() if re.fullmatch(pattern, str(name)))
    if owner := next(owners, None):
        name = f"{owner}/{name}"
    if not _HUB_ID.fullmatch(str(name)):
        raise LoadError(
            f"the adapter names {str(name)[:200]!r} as its base model, which is not a hub id of the form"
            f" ORG/NAME: {advice}"
        )
    if ref and not _HUB_REF.fullmatch(str(ref)):
        raise LoadError(f"the adapter names the revision {str(ref)[:80]!r} of its base model: {advice}")
    return f"hf://{name}@{ref}" if ref else f"hf://{name}"


def _matches(selection: str | Iterable[str], module: str) -> bool:
    """Return whether a module's name matches a regular expression, or ends with one of a list of names."""
    if isinstance(selection, str):
        return bool(re.fullmatch(selection, module))
    return f".{module}".endswith(tuple(f".{each}" for each in selection))


def _check_method(saved: Mapping[str, Any]) -> None:
    method = str(saved.get("peft_type"))
    if method == "LORA":
        return
    if "peft_type" not in saved:
        raise LoadError(f"{ADAPTER_CONFIG} has no peft_type, so PEFT did not save it: train a LoRA adapter")
    adds_tokens = re.search("PROMPT|PREFIX|P_TUNING|CPT", method)
    advice = "serve it as a custom model (spec.custom)" if adds_tokens else MERGE
    raise LoadError(f"the adapter's peft_type is {method[:80]!r}, and only LORA is supported: {advice}")


def _check_initialization(method: str) -> None:
    if name := _CHANGES_THE_BASE.get(method.partition("_niter_")[0]):
        convert = "save it with path_initial_model_for_weight_conversion, which makes it plain LoRA, or "
        raise LoadError(
            f"the adapter was initialised with {name}, which changes the base's weights:"
            f" {'' if name == 'LoftQ' else convert}{MERGE}"
        )
    if method not in _PLAIN_INITIALIZATIONS:
        raise LoadError(
            f"{ADAPTER_CONFIG} sets init_lora_weights to {method[:80]}, which may change the base's weights:"
            f" {MERGE}"
        )
