"""Builds a resource's registry entry."""

import hashlib

import msgspec

from batchyard.messages import CustomCode, Revision, ServedModel
from batchyard.registry.pins import Pin
from batchyard.resources.specs import ModelSpec


def entry(name: str, spec: ModelSpec, pin: Pin) -> ServedModel:
    """A model's pool has its name. While its pin has neither a source nor an error, its requests wait."""
    return ServedModel(
        name=name,
        aliases=list(spec.aliases),
        pool=name,
        parameters=dict(spec.parameters),
        timeout=spec.timeout_seconds,
        revision=_revision(name, spec, pin.source) if pin.source else None,
        error=pin.error,
    )


def _revision(name: str, spec: ModelSpec, source: str) -> Revision:
    code = spec.custom
    draft = Revision(
        id="",
        model=name,
        pool=name,
        source=source,
        task=spec.task,
        engine=spec.engine,
        precision=spec.precision,
        max_batch=spec.batching.max_size,
        custom=CustomCode(code.model, code.processor, dict(code.options)) if code else None,
    )
    digest = hashlib.sha256(msgspec.json.encode([draft, spec.revision], order="sorted")).hexdigest()
    return msgspec.structs.replace(draft, id=digest[:12])
