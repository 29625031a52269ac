"""Describes a model in the terms of the Open Inference Protocol."""

import importlib.metadata
from typing import Any

from batchyard.gateway.models.info import ModelInfo
from batchyard.gateway.protocols.oip import rows
from batchyard.messages import DeclaredTensor, ServedModel, Signature
from batchyard.tensors.datatypes import BYTES

VERSION = "1"
"""Every model has this one version, because a name stands for one revision at a time."""

_STATES = {"loaded": "READY", "loading": "LOADING"}
_EXTENSIONS = ["binary_tensor_data", "generate", "model_configuration", "model_repository", "parameters"]


def server() -> dict[str, Any]:
    return {
        "name": "batchyard",
        "version": importlib.metadata.version("batchyard"),
        "extensions": _EXTENSIONS,
    }


def public_signature(model: ServedModel, declared: Signature) -> Signature:
    """Return the tensors that callers see. A processor hides the tensors that its model declares."""
    if model.is_raw:
        return declared
    datatype, shape = rows.output_of(model)
    return Signature(
        (DeclaredTensor("input", BYTES, ()),),
        (DeclaredTensor(rows.OUTPUT, datatype, shape[1:]),),
        declared.streaming,
    )


def describe(name: str, signature: Signature) -> dict[str, Any]:
    def tensors(declared: tuple[DeclaredTensor, ...]) -> list[dict[str, Any]]:
        rows = () if signature.is_whole else (-1,)
        return [
            {"name": each.name, "datatype": each.datatype, "shape": [*rows, *each.shape]} for each in declared
        ]

    inputs, outputs = tensors(signature.inputs), tensors(signature.outputs)
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "batchyard",
        "inputs": inputs,
        "outputs": outputs,
    }


def configuration(name: str, max_batch: int, signature: Signature) -> dict[str, Any]:
    """Return the parts of Triton's model configuration that its clients read."""

    def tensors(declared: tuple[DeclaredTensor, ...]) -> list[dict[str, Any]]:
        return [
            {
                "name": each.name,
                "data_type": f"TYPE_{each.datatype.replace(BYTES, 'STRING')}",
                "dims": each.shape,
            }
            for each in declared
        ]

    return {
        "name": name,
        "platform": "batchyard",
        "backend": "batchyard",
        "max_batch_size": 0 if signature.is_whole else max_batch,
        "input": tensors(signature.inputs),
        "output": tensors(signature.outputs),
        "model_transaction_policy": {"decoupled": signature.streaming},
    }


def index_entry(info: ModelInfo) -> dict[str, Any]:
    reason = "not loaded: a request loads it" if info.state == "cold" else info.error or ""
    return {
        "name": info.name,
        "version": VERSION,
        "state": _STATES.get(info.state, "UNAVAILABLE"),
        "reason": reason,
    }


def why_not_ready(model: ServedModel, info: ModelInfo) -> str | None:
    """Return the reason, or None. A model that loads on demand is ready while cold, as its resource is."""
    if info.state == "failed":
        return f"the model cannot be loaded: {info.error}"
    if model.revision is None or (model.pinned and info.state == "loading"):
        return "the model is still being loaded"
    return None
