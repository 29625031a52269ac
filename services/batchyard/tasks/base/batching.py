"""Splits a batch into calls that waste little work, and stacks each call's rows into tensors.

A call is one forward pass of a network. A row is one text, image or window of audio in a call. Most items are
one row, and `join_rows` makes an item of several.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.engines.interface import Tensors

Rows = Sequence[Mapping[str, NDArray[Any]]]

LENGTHS = "lengths"
"""The name of the tensor that marks an item of several rows, and holds the length of each."""
PER_TOKEN = "per_token"
"""The name of the tensor that marks a text whose answer is the encoder's vector for each token."""
READY_ANSWER = "ready_answer"
"""The name of the only tensor of an item that needs no network. A model passes it on as it is."""
_ID_TENSORS = ("input_ids", "token_type_ids")
_SAMPLES_PER_TOKEN = 320


@dataclass(frozen=True)
class CallLimits:
    """The most that one call of a network may hold."""

    padding: int
    """The most padding tokens in one call. Beyond this, a second call is cheaper than the padding."""
    tokens: int
    images: int
    windows: int = 4
    """The most windows of Whisper's in one call. Each is 30 s long."""


CALL_LIMITS = {
    # A CPU pays for every padding token, and gains nothing from calls that outgrow its caches.
    "cpu": CallLimits(padding=24, tokens=1024, images=4),
    "cuda": CallLimits(padding=4096, tokens=65536, images=256, windows=32),
}
OPENVINO_PADDING = 72
"""OpenVINO prepares its kernels anew for each shape, so it gains from fewer calls with more padding."""


def network_for(item: Mapping[str, NDArray[Any]]) -> str:
    """Return the name of the network that takes these tensors."""
    return "text" if "input_ids" in item else "speech" if "input_values" in item else "image"


def join_rows(name: str, rows: Sequence[ArrayLike], dtype: type[np.generic] = np.int32) -> Tensors:
    """Pack several texts or windows of audio into one item's tensors."""
    arrays = [np.asarray(row, dtype) for row in rows]
    return {name: np.concatenate(arrays), LENGTHS: np.array(list(map(len, arrays)), np.int32)}


def split_rows(item: Mapping[str, NDArray[Any]]) -> list[Tensors]:
    """Undo `join_rows`. If an image came with the texts, it is the first row."""
    names = [name for name in (*_ID_TENSORS, "input_values") if name in item]
    ends = np.cumsum(item[LENGTHS])
    rows = [
        {name: item[name][start:end] for name in names}
        for start, end in zip(ends - item[LENGTHS], ends, strict=True)
    ]
    if shared := {name: item[name] for name in ("prompt_length", PER_TOKEN) if name in item}:
        rows = [row | shared for row in rows]
    image = {name: tensor for name, tensor in item.items() if name.startswith("pixel_")}
    return [image, *rows] if image else rows


def cost(row: Mapping[str, NDArray[Any]], limits: CallLimits) -> int:
    """Estimate a row's work, in tokens or in what takes about as long as a token."""
    if "input_ids" in row:
        return len(row["input_ids"])
    if "input_values" in row:
        return len(row["input_values"]) // _SAMPLES_PER_TOKEN
    return limits.tokens // limits.images


def plan_calls(items: Rows, limits: CallLimits) -> list[list[int]]:
    """Return, for each call, the indices of the rows that go in it."""
    if network_for(items[0]) == "text":
        return split_by_length([len(item["input_ids"]) for item in items], limits)
    step = limits.images
    return [
        group[start : start + step]
        for group in _group_by_shape(items)
        for start in range(0, len(group), step)
    ]


def plan_fixed_calls(items: Rows, may_pad: bool = True) -> list[list[int]]:
    """Plan calls that each have as many rows as the batch, for a model with `fixedSize`.

    That is one call, unless rows of different shapes cannot be padded. Then each shape gets a call, which is
    filled up with repeats of its last row.
    """
    if network_for(items[0]) == "text" and may_pad:
        return [list(range(len(items)))]
    return [group + group[-1:] * (len(items) - len(group)) for group in _group_by_shape(items)]


def _group_by_shape(items: Rows) -> list[list[int]]:
    """Group rows of equal shape. Padding would change a network's output for an image or for audio."""
    groups: dict[object, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(tuple(tensor.shape for tensor in item.values()), []).append(index)
    return list(groups.values())


def split_by_length(lengths: Sequence[int], limits: CallLimits) -> list[list[int]]:
    """Return, for each call, the indices of the texts that go in it. The longest texts come first."""
    calls: list[list[int]] = []
    width = padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += width - lengths[index]
        if not calls or padding > limits.padding or (len(calls[-1]) + 1) * width > limits.tokens:
            calls.append([])
            width, padding = lengths[index], 0
        calls[-1].append(index)
    return calls


def collate(items: Rows) -> Tensors:
    """Stack rows into one call's inputs. Token ids are padded on the right, and get an `attention_mask`."""
    inputs = {name: np.stack([item[name] for item in items]) for name in items[0] if name not in _ID_TENSORS}
    if "input_ids" in items[0]:
        lengths = np.array([len(item["input_ids"]) for item in items])
        real = np.arange(lengths.max()) < lengths[:, None]
        for name in (name for name in _ID_TENSORS if name in items[0]):
            inputs[name] = np.zeros(real.shape, np.int64)
            inputs[name][real] = np.concatenate([item[name] for item in items])
        inputs["attention_mask"] = real.astype(np.int64)
    return inputs
