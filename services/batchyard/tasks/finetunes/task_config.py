"""Works out the config.json that an adapter would have if it were merged: its architecture and its labels."""

import re
from collections.abc import Mapping
from typing import Any

from batchyard.errors import LoadError
from batchyard.tasks.checkpoints.config import architecture_of
from batchyard.tasks.finetunes import architectures
from batchyard.tasks.finetunes.adapter import Adapter
from batchyard.tasks.finetunes.architectures import Config

NO_HEAD, SEQUENCES = "Model", "ForSequenceClassification"
_TOKENS, _IMAGES = "ForTokenClassification", "ForImageClassification"
_CLASSIFIERS = (SEQUENCES, _TOKENS, _IMAGES, "ForAudioClassification")
_HEAD_OF_TASK = {
    **dict.fromkeys(("feature-extraction", "sentence-similarity", "image-feature-extraction"), NO_HEAD),
    **dict.fromkeys(("text-classification", "text-ranking", "zero-shot-classification"), SEQUENCES),
    "token-classification": _TOKENS,
    "image-classification": _IMAGES,
    "question-answering": "ForQuestionAnswering",
    "fill-mask": "ForMaskedLM",
}
_HEAD_OF_TASK_TYPE = {
    "FEATURE_EXTRACTION": NO_HEAD,
    "SEQ_CLS": SEQUENCES,
    "TOKEN_CLS": _TOKENS,
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
}
_HEAD_IN_NAME = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
_ABOUT_LABELS = (
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type"),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
)


def head_of(config: Config) -> str | None:
    """Return the end of a checkpoint's class name, which names its head."""
    return _head_in(architecture_of(config))


def adapter_config(
    adapter: Adapter, base: Config, own: Config, saved_class: str | None, task: str | None
) -> dict[str, Any]:
    """Return the configuration of the base with the adapter's head.

    `own` is the config.json beside the adapter, which may be empty. `saved_class` is the class of
    sentence-transformers that saved the adapter, if any did, and `task` is the spec's.
    """
    head = _choose_head(_trained_head(adapter, base, own, saved_class), adapter, base, task)
    count = adapter.label_count if head in _CLASSIFIERS else None
    if head in _CLASSIFIERS and not count:
        _check_labels_of_the_bases_classifier(adapter, base, own)
    # A full config says all there is about its labels: transformers leaves out the two default ones.
    keeps_labels = "model_type" not in own and head == head_of(base) and count in (None, _label_count(base))
    config = {key: value for key, value in base.items() if keeps_labels or key not in _ABOUT_LABELS}
    if own.get("id2label"):
        config.pop("label2id", None)
    config |= own
    if count and own.get("id2label") and _label_count(own) != count:
        if not all(str(name).startswith("LABEL_") for name in own["id2label"].values()):
            raise LoadError(
                f"the config.json beside the adapter names {_label_count(own)} labels, and its classifier has"
                f" {count}: list each of them in id2label"
            )
        del config["id2label"]
    if count and not config.get("id2label"):
        config["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        config.pop("label2id", None)
    if count:
        config.pop("num_labels", None)
    if head != head_of(base):
        family = _HEAD_IN_NAME.sub("", architecture_of(base)) or str(base.get("model_type")).title()
        return config | {"architectures": [family + head]}
    return config | {"architectures": base["architectures"]}


def has_the_bases_labels(config: Config, base: Config) -> bool:
    return head_of(config) == head_of(base) and _label_count(config) == _label_count(base)


def _check_labels_of_the_bases_classifier(adapter: Adapter, base: Config, own: Config) -> None:
    """Raise LoadError if an adapter without a classifier has another number of labels than its base."""
    # An architecture that is not in the table may have saved its classifier under any name.
    uses_the_bases = head_of(base) in _CLASSIFIERS and (architectures.find(base) or adapter.has_only_factors)
    states_labels = any(own.get(key) for key in ("model_type", "id2label", "num_labels"))
    if uses_the_bases and states_labels and _label_count(own) != _label_count(base):
        raise LoadError(
            f"the config.json beside the adapter has {_label_count(own)} labels, but the adapter saved no"
            f" classifier, and the base's has {_label_count(base)}: train again with 'classifier' in"
            " modules_to_save"
        )


def _trained_head(adapter: Adapter, base: Config, own: Config, saved_class: str | None) -> str | None:
    """Return the head of the model that the adapter was trained in, if its files say."""
    if saved_class == "SentenceTransformer":
        return NO_HEAD
    if saved_class == "CrossEncoder" and (adapter.label_count or head_of(base) != "ForCausalLM"):
        return SEQUENCES
    if saved_class:
        return head_of(base)
    saved = adapter.config.saved
    named = (
        _HEAD_OF_TASK_TYPE.get(str(saved.get("task_type"))),
        _head_in(str((saved.get("auto_mapping") or {}).get("base_model_class"))),
        head_of(own),
    )
    head = next((each for each in named if each and not (each == NO_HEAD and adapter.label_count)), None)
    # PEFT has no task type for images, so people use the one for texts.
    return _IMAGES if head == SEQUENCES and _takes_images(base) else head


def _choose_head(trained: str | None, adapter: Adapter, base: Config, task: str | None) -> str:
    wanted = _HEAD_OF_TASK.get(task or "")
    if wanted in _CLASSIFIERS and trained in _CLASSIFIERS and wanted != trained:
        raise LoadError(
            f"the adapter was trained in a …{trained} model, so it cannot do {task}: leave out spec.task"
        )
    # A language model keeps its class, which decides how it pools and how it reranks.
    if (
        head_of(base) == "ForCausalLM"
        and (wanted or trained) in (NO_HEAD, SEQUENCES)
        and not adapter.label_count
    ):
        return "ForCausalLM"
    if head := wanted or trained:
        return head
    base_head = head_of(base) or NO_HEAD
    if adapter.label_count and base_head not in _CLASSIFIERS:
        if _takes_images(base):
            return _IMAGES
        raise LoadError(
            "the adapter has a classifier, but no task_type that says what it classifies: set spec.task to"
            " text-classification, token-classification or text-ranking"
        )
    architecture = architectures.find(base)
    return NO_HEAD if architecture and not adapter.has_prefix(architecture.prefix) else base_head


def _takes_images(config: Config) -> bool:
    return "vocab_size" not in config and not {"image_size", "num_channels"}.isdisjoint(config)


def _head_in(class_name: str) -> str | None:
    return match[1] if (match := _HEAD_IN_NAME.search(class_name)) else None


def _label_count(config: Mapping[str, Any]) -> int:
    return len(config.get("id2label") or ()) or int(config.get("num_labels", 2))
