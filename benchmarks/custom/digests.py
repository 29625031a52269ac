"""A model whose answer depends on every byte of both hops' tensors, and that sleeps in place of work.

Options: `salt` tells one model from another. `step` is the seconds that an item takes in preprocess and in
postprocess, and a batch takes `batch` plus `item` for each member. `journal` is a file, to which each process
adds "WHAT PID ITEMS" whenever the number of items that it is running changes.
"""

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard import Context, Model, Processor, Request

TENSOR_BYTES = 8192
"""Too large to ride in a message."""


def number_of(inputs: int | bytes) -> int:
    return inputs if isinstance(inputs, int) else int.from_bytes(inputs[:4])


def expand(inputs: int | bytes) -> NDArray[np.uint8]:
    return np.frombuffer(hashlib.shake_128(repr(inputs).encode()).digest(TENSOR_BYTES), np.uint8)


def mix(x: NDArray[np.uint8], salt: int) -> NDArray[np.uint8]:
    return x[::-1] ^ np.uint8(salt)


def sum_up(number: int, y: NDArray[np.uint8]) -> dict[str, Any]:
    return {"number": number, "digest": hashlib.sha256(y.tobytes()).hexdigest()[:16]}


class Labour:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._journal = options.get("journal")
        self._note("loaded", 0)

    def do(self, stage: str, items: int, seconds: float) -> None:
        self._note(stage, items)
        if seconds:
            time.sleep(seconds)
        self._note(stage, 0)

    def _note(self, what: str, items: int) -> None:
        if self._journal:
            file = os.open(self._journal, os.O_WRONLY | os.O_APPEND)
            os.write(file, f"{what} {os.getpid()} {items}\n".encode())  # one call, so a kill tears no line
            os.close(file)


class Digest(Processor):
    def __init__(self, context: Context) -> None:
        self._labour, self._seconds = Labour(context.options), context.options.get("step", 0)

    def preprocess(self, request: Request) -> Mapping[str, Any]:
        self._labour.do("preprocess", 1, self._seconds)
        request.state["number"] = number_of(request.inputs)
        return {"x": expand(request.inputs)}

    def postprocess(self, request: Request, outputs: Mapping[str, Any]) -> dict[str, Any]:
        self._labour.do("postprocess", 1, self._seconds)
        return sum_up(request.state["number"], outputs["y"])


class Mix(Model):
    def __init__(self, context: Context) -> None:
        self._labour, self._options = Labour(context.options), context.options

    def predict(self, batch: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        self._labour.do("infer", len(batch), self._options["batch"] + self._options["item"] * len(batch))
        return [{"y": mix(item["x"], self._options["salt"])} for item in batch]
