"""How much memory a checkpoint's weights take, told from their files without reading them."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path

from batchyard.sources.choice import one_copy

_WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
_HEADER_BYTES = 100_000_000
_UNUSED = re.compile(r"(^|\.)(decoder|cls|pooler|lm_\w+|mlm\w*|embed_out|vocab_\w+|\w+_predictions)\.")
"""Parts that were saved for training, and that a task may leave out."""


def least_bytes(folder: Path, precision: str, unused: tuple[str, ...] = ()) -> int:
    """Errs low, and counts nothing for a damaged file: its load says what is wrong with it."""
    size, width = 0, _WIDTHS[precision]
    for name in one_copy(file.name for file in folder.glob("*model*")):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            if name.endswith(".safetensors"):
                size += _count_values(folder / name, unused) * width
            else:
                size += _guess_values(folder / name) * width
    return size


def _count_values(file: Path, unused: tuple[str, ...]) -> int:
    with file.open("rb") as opened:
        header = json.loads(opened.read(min(int.from_bytes(opened.read(8), "little"), _HEADER_BYTES)))
    return sum(
        math.prod(map(int, tensor["shape"]))
        for name, tensor in header.items()
        if name != "__metadata__"
        and tensor["dtype"].startswith(("F", "BF"))
        and not (_UNUSED.search(name) or name.startswith(unused))
    )


def _guess_values(pickle: Path) -> int:
    """A pickle's contents are not known until it is read, so it is taken for float32."""
    config = json.loads(pickle.with_name("config.json").read_bytes())
    return pickle.stat().st_size // 4 // (3 if config.get("is_encoder_decoder") else 1)
