"""Finds a fine-tune's base, fixes it to a version, and checks it without downloading its weights."""

import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from batchyard.errors import LoadError
from batchyard.sources.fetcher import SourceFetcher
from batchyard.sources.file_filter import FileFilter
from batchyard.sources.remote import SourceUnavailable
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG, as_load_error, read_config
from batchyard.tasks.checkpoints.weights import check_weights
from batchyard.tasks.finetunes import layout
from batchyard.tasks.finetunes.adapter_config import AdapterConfig, named_base
from batchyard.tasks.finetunes.tensor_files import Shapes, listed_shapes

REMEMBERED_SECONDS = 10
"""How long a remote base is not asked again, so that a thousand new adapters make few calls to its server."""


class CheckedBase(NamedTuple):
    source: str
    """The base, fixed to a commit or digest."""
    shapes: Shapes | None
    """The shapes of its tensors, or None if they cannot be read without a download."""
    outage: str | None


_recent: dict[object, tuple[float, CheckedBase]] = {}
_recent_lock = threading.Lock()


def resolve_base(
    declared: str | None, own: Path, sources: SourceFetcher, file_filter: FileFilter, holds: ExitStack
) -> CheckedBase:
    """Check the declared base, or else the one that the adapter in `own` names. Raises LoadError."""
    source = declared or named_base(AdapterConfig(read_config(own / ADAPTER_CONFIG)).saved)
    key, now = (sources.store.root, sources.pool, source, file_filter), time.monotonic()
    with _recent_lock:
        for expired in [each for each, (at, _) in _recent.items() if now - at >= REMEMBERED_SECONDS]:
            del _recent[expired]
        if key in _recent:
            return _recent[key][1]
    try:
        checked = _check(source, sources, file_filter, holds)
    except SourceUnavailable as outage:
        raise SourceUnavailable(f"the base cannot be reached: {outage}") from None
    except LoadError as error:
        which = "spec.base" if declared else f"the base that {ADAPTER_CONFIG} names ({source})"
        raise type(error)(
            f"{which} cannot be used: {str(error).rstrip('.')}. Set spec.base to the checkpoint that this"
            " model was trained on"
        ) from None
    if not source.startswith(("file://", "pvc://")):
        with _recent_lock:
            _recent[key] = time.monotonic(), checked
    return checked


def read_base_config(base: Path) -> dict[str, object]:
    """Return the configuration of the base's transformer. Raises LoadError if the folder cannot be a base."""
    encoder = layout.encoder_folder(base)
    if (encoder / ADAPTER_CONFIG).exists():
        raise LoadError("it has an adapter of its own, and a base must be a plain checkpoint")
    if not (encoder / "config.json").is_file():
        raise LoadError("it has no config.json, so it is not a Hugging Face checkpoint")
    return read_config(encoder / "config.json")


def _check(source: str, sources: SourceFetcher, file_filter: FileFilter, holds: ExitStack) -> CheckedBase:
    resolved, listing, outage = sources.inspect(source, file_filter, holds)
    path, shapes = sources.fetch(resolved, file_filter, holds), None
    config = read_base_config(path)
    if listing:
        check_weights(path, listing, "auto", takes_onnx=False)
        name = layout.encoder_folder(path).relative_to(path) / "model.safetensors"
        with as_load_error("weights"), suppress(SourceUnavailable):
            shapes = None if config.get("transformers_weights") else listed_shapes(listing, name.as_posix())
    return CheckedBase(resolved, shapes, outage)
