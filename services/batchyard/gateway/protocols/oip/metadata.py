"""What the Open Inference Protocol tells of a model."""

from typing import Any

from batchyard.gateway.models.resolver import ModelInfo
from batchyard.gateway.protocols.oip import rows
from batchyard.messages import DeclaredTensor, ServedModel, Signature
from batchyard.tensors.datatypes import BYTES

VERSION = "1"
"""A name stands for one revision at a time."""

_STATES = {"loaded": "READY", "loading": "LOADING"}


def as_seen(model: ServedModel, declared: Signature) -> Signature:
    """Callers reach a model that has a processor through that, and never its own tensors."""
    if model.is_raw:
        return declared
    datatype, shape = rows.output_of(model)
    return Signature(
        (DeclaredTensor("input", BYTES, ()),),
        (DeclaredTensor(rows.OUTPUT, datatype, shape[1:]),),
        declared.streaming,
    )


def describe(name: str, signature: Signature) -> dict[str, Any]:
    def tensors(ports: tuple[DeclaredTensor, ...]) -> list[dict[str, Any]]:
        return [{"name": each.name, "datatype": each.datatype, "shape": [-1, *each.shape]} for each in ports]

    inputs, outputs = tensors(signature.inputs), tensors(signature.outputs)
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "batchyard",
        "inputs": inputs,
        "outputs": outputs,
    }


def configuration(name: str, max_batch: int, signature: Signature) -> dict[str, Any]:
    """As much of Triton's as its clients read."""

    def tensors(ports: tuple[DeclaredTensor, ...]) -> list[dict[str, Any]]:
        return [
            {
                "name": each.name,
                "data_type": f"TYPE_{each.datatype.replace(BYTES, 'STRING')}",
                "dims": each.shape,
            }
            for each in ports
        ]

    return {
        "name": name,
        "platform": "batchyard",
        "backend": "batchyard",
        "max_batch_size": max_batch,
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
    """One that is loaded on demand is ready while it is cold, as its resource is."""
    if info.state == "failed":
        return f"the model cannot be loaded: {info.error}"
    if model.revision is None or (model.pinned and info.state == "loading"):
        return "the model is still being loaded"
    return None
