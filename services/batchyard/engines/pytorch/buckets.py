"""Rounds the shapes of calls up to a few, so that few have to be compiled."""

from typing import NamedTuple

import numpy as np

from batchyard.engines.interface import Tensors

_PER_TOKEN = ("input_ids", "token_type_ids", "attention_mask")
_SHORTEST = 16


class Bucket(NamedTuple):
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    """The padded shape of each input, by name."""
    adds_tokens: bool
    """Whether the call gets padding tokens. Those can change an answer, so such calls are checked apart."""


def tokens_of(inputs: Tensors) -> int:
    return inputs["input_ids"].shape[1] if "input_ids" in inputs else 0


def bucket_of(inputs: Tensors, longest: int) -> Bucket | None:
    """Return a call's bucket, or None if padding would exceed the `longest` length known to be safe.

    On a GPU, one position too many causes a device assert, which only a new process recovers from.
    """
    tokens = tokens_of(inputs)
    length = tokens and _length_for(tokens)
    if length > max(longest, tokens):
        return None
    shapes = tuple(
        (name, (_power_of_two(len(each)), *((length,) if name in _PER_TOKEN else each.shape[1:])))
        for name, each in inputs.items()
    )
    return Bucket(shapes, length > tokens)


def fill(inputs: Tensors, bucket: Bucket) -> Tensors:
    """Pad a call to its bucket. Added tokens are masked, and added items repeat the last item."""
    filled = {}
    for name, shape in bucket.shapes:
        given = inputs[name]
        filled[name] = np.zeros(shape, given.dtype)
        filled[name][tuple(map(slice, given.shape))] = given
        filled[name][len(given) :] = filled[name][len(given) - 1]
    return filled


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _length_for(tokens: int) -> int:
    """Round a length up to the next of 16, 32, 64, 96, 128, 192, 256, 384, 512 and so on."""
    length = max(_power_of_two(tokens), _SHORTEST)
    return length * 3 // 4 if 64 < tokens <= length * 3 // 4 else length
