"""Measures the RAM and GPU memory that models may use and do use, and returns freed memory."""

import contextlib
import ctypes
import gc
import sys
from pathlib import Path
from typing import Any

from batchyard.errors import causes
from batchyard.system import hardware
from batchyard.tensors.shm import SUFFIX

WEIGHTS_SHARE = 0.7
"""The share of a device's memory that weights may take. The rest is for batches and the process itself."""

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_OUT_OF_MEMORY_PHRASES = (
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
        return int(WEIGHTS_SHARE * (free + torch.cuda.memory_reserved()))
    return int(WEIGHTS_SHARE * hardware.usable_memory())


def in_use(device: str) -> int:
    """Return the bytes that this process holds on the GPU, or else in RAM and in mapped files.

    The growth of this figure gives the size of a load. That is only accurate while other threads are quiet.
    """
    if device == "cuda":
        return int(cuda.memory_allocated()) if (cuda := _cuda()) else 0
    total = 0
    with contextlib.suppress(OSError):  # Some systems have no /proc.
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
    """Return freed memory to the system.

    `collect` runs the garbage collector first, which modules and compiled code need since they form cycles.
    """
    if collect:
        gc.collect()
    if cuda := _cuda():
        cuda.empty_cache()
    if _malloc_trim:
        _malloc_trim(0)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether an error, or any of its causes, says that memory ran out.

    Most libraries say so only in the message, and some wrap the error in one of their own.
    """
    return any(
        isinstance(each, MemoryError) or any(words in str(each).lower() for words in _OUT_OF_MEMORY_PHRASES)
        for each in causes(error)
    )


def _cuda() -> Any:
    """Return `torch.cuda` if this process has used the GPU, or else None. This never imports torch."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if getattr(cuda, "is_initialized", bool)() else None
