"""Rounds the shapes of calls up to a few, so that few have to be compiled."""

from typing import NamedTuple

import numpy as np

from batchyard.engines.interface import Tensors

_PER_TOKEN = ("input_ids", "token_type_ids", "attention_mask")
_SHORTEST = 16


class Bucket(NamedTuple):
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    """By input."""
    adds_tokens: bool
    """Some networks mind that, so calls that fill their bucket's length are checked apart from the rest."""


def tokens_of(inputs: Tensors) -> int:
    return inputs["input_ids"].shape[1] if "input_ids" in inputs else 0


def bucket_of(inputs: Tensors, longest: int) -> Bucket | None:
    """None if texts would grow past the `longest` that the network is known to take.

    On a GPU, one position too many is an error that only a new process recovers from.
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
    """Further tokens are masked, and further items repeat the last."""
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
    """16, 32, 64, 96, 128, 192, 256, 384, 512 and so on."""
    length = max(_power_of_two(tokens), _SHORTEST)
    return length * 3 // 4 if 64 < tokens <= length * 3 // 4 else length
