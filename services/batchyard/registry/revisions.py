"""Names a model's files and settings by their content, so that every process agrees on what they are."""

import hashlib
from collections.abc import Mapping

import msgspec

from batchyard.messages import CustomCode, Revision
from batchyard.resources.specs import ModelSpec


def revision_of(name: str, spec: ModelSpec, source: str) -> Revision:
    """`source` stands in for the spec's. A model that names no pool has one with its own name."""
    code = spec.custom
    unnamed = Revision(
        id="",
        model=name,
        pool=spec.pool or name,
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
    return msgspec.structs.replace(unnamed, id=_digest([unnamed, spec.revision]))


def config_map_source(name: str, files: Mapping[str, bytes]) -> str:
    """The source that stands for just these files."""
    return f"configmap://{name}@{_digest(dict(files))}"


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]
