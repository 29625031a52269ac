"""How much memory there is for models, how much one takes, and how to get it back."""

import contextlib
import ctypes
import gc
import sys
from pathlib import Path
from typing import Any

from batchyard.errors import causes
from batchyard.system import hardware
from batchyard.tensors.shm import SUFFIX

SHARE = 0.7
"""Of a device's memory, for weights. The rest is for batches, and for the process itself."""

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "failed to allocate memory",
    "bad_alloc",
    "_status_alloc_failed",
)


def for_models(device: str) -> int:
    """Return the bytes that weights may take. On a GPU, what other processes hold now is left out first."""
    if device == "cuda":
        import torch

        free, _ = torch.cuda.mem_get_info()
        return int(SHARE * (free + torch.cuda.memory_reserved()))
    return int(SHARE * hardware.usable_memory())


def in_use(device: str) -> int:
    """What this process holds on the GPU; or in memory, with the files that it has mapped.

    It measures a load by its growth, which is only as true as the other threads are quiet.
    """
    if device == "cuda":
        return int(cuda.memory_allocated()) if (cuda := _cuda()) else 0
    total = 0
    with contextlib.suppress(OSError):  # there is no /proc
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                total += 1024 * int(line.split()[1])
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, *_, path = line.split(maxsplit=5)
            if path.startswith("/") and not any(part in path for part in (".so", "/dev/", SUFFIX)):
                start, end = (int(address, 16) for address in span.split("-"))
                total += end - start
    return total


def release_unused(*, collect: bool) -> None:
    """Returns freed memory to the system. `collect` is for what lies in cycles: modules, compiled code."""
    if collect:
        gc.collect()
    if cuda := _cuda():
        cuda.empty_cache()
    if _malloc_trim:
        _malloc_trim(0)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Libraries say so only in words, and some wrap the error in their own."""
    return any(
        isinstance(each, MemoryError) or any(words in str(each).lower() for words in _OUT_OF_MEMORY)
        for each in causes(error)
    )


def _cuda() -> Any:
    """Imports nothing: a process that has not used torch holds none of its memory."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if getattr(cuda, "is_initialized", bool)() else None
