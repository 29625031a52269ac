"""Cuts a batch into the calls that waste least, and lays each call's items side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.engines.interface import Tensors

Rows = Sequence[Mapping[str, NDArray[Any]]]

LENGTHS = "lengths"
"""The tensor that marks an item of several rows, and says how long each is."""
_PER_TOKEN = ("input_ids", "token_type_ids")
_SAMPLES_A_TOKEN = 320


@dataclass(frozen=True)
class CallLimits:
    """What one call of a network may hold."""

    padding: int
    """The most padding tokens in one call: about what it costs to make another call instead."""
    tokens: int
    images: int
    windows: int = 4
    """Of Whisper's, each 30 s."""


CALL_LIMITS = {
    # A CPU pays for every padding token, and gains nothing from calls that outgrow its caches.
    "cpu": CallLimits(padding=24, tokens=1024, images=4),
    "cuda": CallLimits(padding=4096, tokens=65536, images=256, windows=32),
}


def network_for(item: Mapping[str, NDArray[Any]]) -> str:
    return "text" if "input_ids" in item else "speech" if "input_values" in item else "image"


def join_rows(name: str, rows: Sequence[ArrayLike], dtype: type[np.generic] = np.int32) -> Tensors:
    """For an item with several texts or stretches of sound. Each becomes a row of some call."""
    arrays = [np.asarray(row, dtype) for row in rows]
    return {name: np.concatenate(arrays), LENGTHS: np.array(list(map(len, arrays)), np.int32)}


def split_rows(item: Mapping[str, NDArray[Any]]) -> list[Tensors]:
    """Undoes `join_rows`. A picture that came with the texts is the first row."""
    name = "input_ids" if "input_ids" in item else "input_values"
    rows = [{name: row} for row in np.split(item[name], np.cumsum(item[LENGTHS])[:-1])]
    if "prompt_length" in item:
        rows = [row | {"prompt_length": item["prompt_length"]} for row in rows]
    return [{"pixel_values": item["pixel_values"]}, *rows] if "pixel_values" in item else rows


def cost(row: Mapping[str, NDArray[Any]], limits: CallLimits) -> int:
    """In tokens, or what takes about as long."""
    if "input_ids" in row:
        return len(row["input_ids"])
    if "input_values" in row:
        return len(row["input_values"]) // _SAMPLES_A_TOKEN
    return limits.tokens // limits.images


def plan_calls(items: Rows, limits: CallLimits) -> list[list[int]]:
    """The positions of the items in each call."""
    if network_for(items[0]) == "text":
        return cut_by_length([len(item["input_ids"]) for item in items], limits)
    step = limits.images
    return [group[start : start + step] for group in _by_shape(items) for start in range(0, len(group), step)]


def plan_fixed_calls(items: Rows, may_pad: bool = True) -> list[list[int]]:
    """Every call has as many items as the batch: one call, unless images of several shapes need one each."""
    if network_for(items[0]) == "text" and may_pad:
        return [list(range(len(items)))]
    return [group + group[-1:] * (len(items) - len(group)) for group in _by_shape(items)]


def _by_shape(items: Rows) -> list[list[int]]:
    """Padding would change what a network makes of a picture or a sound."""
    alike: dict[object, list[int]] = {}
    for at, item in enumerate(items):
        alike.setdefault(tuple(tensor.shape for tensor in item.values()), []).append(at)
    return list(alike.values())


def cut_by_length(lengths: Sequence[int], limits: CallLimits) -> list[list[int]]:
    """The positions of the texts in each call, longest first."""
    calls: list[list[int]] = []
    width = padding = 0
    for at in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += width - lengths[at]
        if not calls or padding > limits.padding or (len(calls[-1]) + 1) * width > limits.tokens:
            calls.append([])
            width, padding = lengths[at], 0
        calls[-1].append(at)
    return calls


def collate(items: Rows) -> Tensors:
    """Stacks tensors. Token ids are padded on the right, and gain an `attention_mask`."""
    inputs = {name: np.stack([item[name] for item in items]) for name in items[0] if name not in _PER_TOKEN}
    if "input_ids" in items[0]:
        lengths = np.array([len(item["input_ids"]) for item in items])
        real = np.arange(lengths.max()) < lengths[:, None]
        for name in (name for name in _PER_TOKEN if name in items[0]):
            inputs[name] = np.zeros(real.shape, np.int64)
            inputs[name][real] = np.concatenate([item[name] for item in items])
        inputs["attention_mask"] = real.astype(np.int64)
    return inputs
