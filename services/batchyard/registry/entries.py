"""Builds a resource's registry entry."""

import hashlib

import msgspec

from batchyard.messages import CustomCode, Revision, ServedModel
from batchyard.registry.pins import Pin
from batchyard.resources.specs import ModelSpec


def resolved(name: str, spec: ModelSpec, pinned: str) -> ServedModel:
    """The entry of a model whose source has been fixed to `pinned`. Its pool has its name."""
    code = spec.custom
    draft = Revision(
        id="",
        model=name,
        pool=name,
        source=pinned,
        task=spec.task,
        engine=spec.engine,
        precision=spec.precision,
        max_batch=spec.batching.max_size,
        custom=CustomCode(code.model, code.processor, dict(code.options)) if code else None,
    )
    digest = hashlib.sha256(msgspec.json.encode([draft, spec.revision], order="sorted")).hexdigest()
    return _entry(name, spec, msgspec.structs.replace(draft, id=digest[:12]), None)


def unresolved(name: str, spec: ModelSpec, error: str | None) -> ServedModel:
    """The entry of a model whose source failed with `error`. With no error yet, its requests wait."""
    return _entry(name, spec, None, error)


def entry(name: str, spec: ModelSpec, pin: Pin) -> ServedModel:
    return resolved(name, spec, pin.source) if pin.source else unresolved(name, spec, pin.error)


def _entry(name: str, spec: ModelSpec, revision: Revision | None, error: str | None) -> ServedModel:
    return ServedModel(
        name=name,
        aliases=list(spec.aliases),
        pool=name,
        parameters=dict(spec.parameters),
        timeout=spec.timeout_seconds,
        revision=revision,
        error=error,
    )
