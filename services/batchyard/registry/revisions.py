"""Derives a revision's id from its source and settings, so that every process computes the same id."""

import hashlib
from collections.abc import Mapping

import msgspec

from batchyard.messages import FILE_TASKS, CustomCode, Revision, split_config_map
from batchyard.registry.planning import pool_of
from batchyard.resources.specs import ModelSpec, config_map_of


def revision_of(
    name: str,
    spec: ModelSpec,
    source: str,
    custom_source: str | None = None,
    detected: str | None = None,
    base: str | None = None,
) -> Revision:
    """Build the revision of a spec. The sources replace the spec's own, and are usually resolved.

    `detected` is the task that the source's check found. A model file's task goes into the revision, because
    the workers never see the file. It follows from the source, so it is no part of the id.
    """
    code = None
    if custom := spec.custom:
        code = CustomCode.of(
            custom.model, custom.processor, dict(custom.options), custom_source or custom.source
        )
    without_id = Revision(
        id="",
        model=name,
        pool=pool_of(name, spec).name,
        source=source,
        task=spec.task,
        engine="onnx" if spec.needs_onnx else spec.engine,
        precision=spec.precision,
        max_batch=spec.batching.max_size,
        custom=code,
        max_wait=spec.batching.max_wait_milliseconds / 1000,
        fixed_size=spec.batching.fixed_size,
        trust_remote_code=spec.trust_remote_code,
        prompts=dict(spec.prompts) or msgspec.UNSET,
        code_source=custom_source if custom_source and not custom else msgspec.UNSET,
        base=base or spec.base or msgspec.UNSET,
    )
    task = detected if detected in FILE_TASKS else spec.task
    return msgspec.structs.replace(without_id, task=task, id=digest([without_id, spec.revision]))


def config_map_source(name: str, files: Mapping[str, bytes]) -> str:
    """Return a ConfigMap's resolved source. It holds a hash of the files, so an edit makes a new revision."""
    return f"configmap://{name}@{digest(dict(files))}"


def resolve_config_map(source: str | None, resolved: Mapping[str, str]) -> str | None:
    """Resolve a source that names a ConfigMap or one of its keys, given the resolved ConfigMaps by name."""
    if not source or not (whole := resolved.get(config_map_of(source) or "")):
        return None
    _, key = split_config_map(source)
    return f"{whole}/{key}" if key else whole


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]
