"""Derives a revision's id from its source and settings, so that every process computes the same id."""

import hashlib
from collections.abc import Mapping

import msgspec

from batchyard.messages import CustomCode, Revision
from batchyard.registry.planning import pool_of
from batchyard.resources.specs import ModelSpec


def revision_of(name: str, spec: ModelSpec, source: str) -> Revision:
    """Build the revision of a spec. `source` replaces the spec's own, and is usually its resolved form."""
    code = spec.custom
    without_id = Revision(
        id="",
        model=name,
        pool=pool_of(name, spec).name,
        source=source,
        task=spec.task,
        engine="onnx" if spec.needs_onnx else spec.engine,
        precision=spec.precision,
        max_batch=spec.batching.max_size,
        custom=CustomCode(code.model, code.processor or "", dict(code.options)) if code else None,
        max_wait=spec.batching.max_wait_milliseconds / 1000,
        fixed_size=spec.batching.fixed_size,
        trust_remote_code=spec.trust_remote_code,
    )
    return msgspec.structs.replace(without_id, id=_digest([without_id, spec.revision]))


def config_map_source(name: str, files: Mapping[str, bytes]) -> str:
    """Return a ConfigMap's resolved source. It holds a hash of the files, so an edit makes a new revision."""
    return f"configmap://{name}@{_digest(dict(files))}"


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]
