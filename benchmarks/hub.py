"""Fetches a checkpoint as a pool would, so that the run itself needs no network."""

from functools import cache
from pathlib import Path

from batchyard.registry.revisions import revision_of
from batchyard.resources.specs import parse_model
from batchyard.settings import Settings
from batchyard.tasks import loading


def no_files(source: str) -> dict[str, bytes]:
    raise LookupError(f"no benchmark declares a ConfigMap, yet {source} was asked for")


@cache
def folder(repo: str) -> Path:
    spec, settings = parse_model("model", {"source": f"hf://{repo}"}), Settings.read()
    pinned = loading.check(revision_of("model", spec, spec.source), settings, no_files).source
    return loading.fetch(revision_of("model", spec, pinned), settings, no_files, weights=True).path
