"""Readies the large native libraries for their import, while other threads go on answering.

Python holds the GIL while it links an extension, which for these takes up to a second from a cold disk.
"""

import ctypes
import gc
import importlib.util
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

YOUNG_OBJECTS = 50_000
_TRANSFORMERS = threading.RLock()


@contextmanager
def using_transformers() -> Iterator[None]:
    """Its lazy imports fail when two threads make them, and a load patches torch for the whole process.

    Garbage is seldom collected meanwhile. An import leaves none, and would spend a sixth of its time on that.
    """
    with _TRANSFORMERS:
        before = gc.get_threshold()
        gc.set_threshold(YOUNG_OBJECTS)
        try:
            yield
        finally:
            gc.set_threshold(*before)


@cache
def link_torch() -> None:
    """As torch does it, but by a foreign call, which lets the GIL go. The import reports any failure."""
    link, folder = ctypes.CDLL(None).dlopen, _folder("torch") / "lib"
    link.restype = ctypes.c_void_p
    if link(bytes(folder / "libtorch_global_deps.so"), os.RTLD_NOW | os.RTLD_GLOBAL):
        link(bytes(folder / "libtorch.so"), os.RTLD_NOW)


@cache
def read_onnxruntime() -> None:
    """Into the page cache. It is all one extension, which must not be linked without the GIL."""
    for library in _folder("onnxruntime").glob("capi/onnxruntime_pybind11_state*.so"):
        with library.open("rb") as file:
            while file.read(2**20):
                pass


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else Path(os.devnull)
