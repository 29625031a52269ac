"""Loads models with Batchyard's own loader but without a server, for the baselines."""

from batchyard.authoring import Item, Processor, Request
from batchyard.local.documents import DeclaredModel
from batchyard.registry.revisions import revision_of
from batchyard.settings import Settings
from batchyard.tasks import loading
from batchyard.tensors.arrays import as_tensors


def fetch(model: DeclaredModel, settings: Settings) -> loading.FetchedRevision:
    revision = revision_of(model.name, model.spec, model.spec.source)
    return loading.fetch(revision, settings, _no_files, weights=True)


def preprocess(processor: Processor, request: Request) -> Item:
    return Item(as_tensors(processor.preprocess(request), "preprocess"))


def _no_files(source: str) -> dict[str, bytes]:
    raise LookupError(f"no benchmark declares a ConfigMap, yet {source} was asked for")
