"""Describes a model as `/info` does. A fact that is not known is null."""

from importlib.metadata import version
from typing import Any

from batchyard.gateway.dispatch.inflight import queue_limit
from batchyard.gateway.protocols.tei import abilities
from batchyard.gateway.protocols.tei.forms import RERANKER_LABEL
from batchyard.messages import ServedModel
from batchyard.settings import Settings
from batchyard.tasks.text.modes import TextModelFacts

_HUB = "hf://"
_VERSION = version("batchyard")


def describe(model: ServedModel, facts: TextModelFacts, settings: Settings) -> dict[str, Any]:
    revision, queued = model.revision, queue_limit(model, settings)
    assert revision
    # Any other source may be a path or a bucket, which is not for callers to know.
    is_from_hub = revision.source.startswith(_HUB)
    repository, _, commit = revision.source.removeprefix(_HUB).partition("@")
    return {
        "model_id": repository if is_from_hub else model.name,
        "model_sha": commit if is_from_hub and commit else None,
        "model_dtype": revision.precision,
        "served_model_name": model.name,
        "model_type": _model_type(model, facts),
        "max_concurrent_requests": queued,
        "max_input_length": facts.max_tokens,
        "max_batch_tokens": facts.max_tokens and facts.max_tokens * revision.max_batch,
        "max_batch_requests": revision.max_batch,
        "max_client_batch_size": min(settings.max_items, queued),
        "auto_truncate": model.parameters.get("truncate") is not False,
        "tokenization_workers": None,
        "version": _VERSION,
        "sha": None,
        "docker_label": None,
    }


def _model_type(model: ServedModel, facts: TextModelFacts) -> dict[str, Any]:
    if model.task == abilities.RANKING:
        return {"reranker": _label_maps([RERANKER_LABEL])}
    if model.task == abilities.CLASSIFICATION:
        return {"classifier": _label_maps(facts.labels or [])}
    pooling = "+".join(facts.pooling or ()).replace("lasttoken", "last_token") or None
    return {"embedding": {"pooling": "splade" if model.task == abilities.SPARSE else pooling}}


def _label_maps(labels: list[str]) -> dict[str, Any]:
    return {
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "label2id": {label: number for number, label in enumerate(labels)},
    }
