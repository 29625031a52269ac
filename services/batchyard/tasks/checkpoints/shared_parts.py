"""Lets the processors of a worker share one tokenizer or image processor, if their files have equal contents.

Loading either takes far longer than loading an adapter, and a base may have a thousand of those. Contents are
compared, and not paths, because sentence-transformers saves a copy of the tokenizer with each adapter.
"""

import hashlib
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_MOST_BYTES = 100_000_000
"""No part has this much in its files, so a folder that does holds other data too, which is slow to hash."""

_parts = WeakValueDictionary[Hashable, Any]()
_lock = threading.Lock()


def shared_part(files: Iterable[Path], settings: Hashable, load: Callable[[], T]) -> T:
    """Return the part that is in use for such files and settings, or else load it.

    Any thread may call this. A part that is in use is only handed over, and none of its methods is called.
    """
    try:
        stats = {file: file.stat() for file in sorted(files)}
        if sum(stat.st_size for stat in stats.values()) > _MOST_BYTES:
            return load()
        digests = [
            (file.name, _digest(file.resolve(), (stat.st_ino, stat.st_size, stat.st_ctime_ns)))
            for file, stat in stats.items()
        ]
    except OSError:  # Loading reports the file, if the part needs it.
        return load()
    key = settings, *digests
    with _lock:
        part: T | None = _parts.get(key)
    if part is None:
        loaded = load()
        with _lock:
            part = _parts.setdefault(key, loaded)
    return part


@lru_cache(64)
def _digest(file: Path, version: Hashable) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
