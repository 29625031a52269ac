"""Estimates the size and the kind of a model's weights, from the sizes and headers of their files."""

import itertools
import json
import math
import os
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from batchyard.sources.file_filter import WEIGHT_SUFFIXES, preferred_weights

WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
_MOST_FILES = 2000
_DAMAGE = OSError, ValueError, AttributeError, SafetensorError
_UNUSED = re.compile(r"(^|\.)(decoder|cls|pooler|lm_\w+|mlm\w*|embed_out|vocab_\w+|\w+_predictions)\.")
"""Matches the names of weights that were saved for training, and that a task may not load."""


def least_bytes(folder: Path, precision: str, unused: tuple[str, ...] = ()) -> int:
    """Return a lower bound on the weights' size. A damaged file counts as 0, and its load fails later."""
    size, width = 0, WIDTHS[precision]
    for name in preferred_weights(file.name for file in folder.glob("*model*")):
        with suppress(*_DAMAGE):
            if name.endswith(".safetensors"):
                size += sum(map(math.prod, _shapes(folder / name, unused))) * width
            else:
                size += _guess_values(folder / name) * width
    return size


def is_convolutional(folder: Path) -> bool:
    """Return whether most of the weights belong to convolutions. Only safetensors files can show this."""
    sizes = Counter[bool]()
    for file in folder.glob("*model*.safetensors"):
        with suppress(*_DAMAGE):
            for shape in _shapes(file, ()):
                sizes[len(shape) > 2] += math.prod(shape)
    return sizes[True] > sizes[False]


def guess_bytes(folder: Path) -> int:
    """Estimate a custom model's size. A folder often holds several formats, so only the largest counts."""
    sizes = Counter[str]()
    for file in itertools.islice(_walk(folder), _MOST_FILES):
        if file.suffix in WEIGHT_SUFFIXES:
            with suppress(OSError):
                sizes[file.suffix] += file.stat().st_size
    return max(sizes.values(), default=0)


def _walk(folder: Path) -> Iterator[Path]:
    """Yield a folder's entries breadth first, and lazily, so that a huge folder is never fully listed."""
    folders = deque([folder])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry))
                yield Path(entry)


def _shapes(file: Path, unused: tuple[str, ...]) -> list[list[int]]:
    """Return the shapes of a safetensors file's floating-point weights, without reading them."""
    with safe_open(file, "numpy") as opened:
        names = (name for name in opened.keys() if not (_UNUSED.search(name) or name.startswith(unused)))  # noqa: SIM118
        tensors = map(opened.get_slice, names)
        return [each.get_shape() for each in tensors if each.get_dtype().startswith(("F", "BF"))]


def _guess_values(pickle: Path) -> int:
    """Estimate the number of weights in a pickle, which has no header, by assuming float32."""
    config = json.loads(pickle.with_name("config.json").read_bytes())
    return pickle.stat().st_size // 4 // (3 if config.get("is_encoder_decoder") else 1)
