"""Turns one row's hidden states into its outputs, in NumPy: pooling, Dense modules and classifiers.

Heads run outside the shared network, so the rows of one call may have heads of any kind and size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from batchyard.engines.interface import Tensors
from batchyard.tasks.base.labels import sigmoid
from batchyard.tasks.finetunes.tensor_files import Array

Layer = Callable[[Array], Array]

_ERF_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def _gelu(values: Array) -> Array:
    """NumPy has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is as exact as float32."""
    size = np.abs(values) / math.sqrt(2)
    tail = np.polyval(_ERF_POLYNOMIAL, 1 / (1 + 0.3275911 * size)) * np.exp(-size * size) / 2
    return np.asarray(values * np.where(values > 0, 1 - tail, tail), np.float32)


ACTIVATIONS: dict[str, Layer] = {
    "identity": lambda values: values,
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
    "gelu": _gelu,
    "sigmoid": sigmoid,
    "silu": lambda values: values * sigmoid(values),
}
"""Each has transformers' name for it, which is also the name of its `torch.nn` class in lower case."""


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Array
    """The weight has a row for each output, as torch stores it."""
    bias: Array | None = None
    activation: str = "identity"
    factors: tuple[Array, Array] | None = None
    """LoRA's factors. They are kept apart from the weight, which may be the base's."""

    def __call__(self, values: Array) -> Array:
        result = values @ self.weight.T
        if self.bias is not None:
            result += self.bias
        if self.factors:
            result += values @ self.factors[0] @ self.factors[1]
        return ACTIVATIONS[self.activation](result)


@dataclass(frozen=True, slots=True)
class LayerNorm:
    weight: Array
    bias: Array | None
    eps: float

    def __call__(self, values: Array) -> Array:
        centred = values - values.mean(-1, keepdims=True)
        result: Array = centred / np.sqrt(centred.var(-1, keepdims=True) + self.eps) * self.weight
        return result if self.bias is None else result + self.bias


@dataclass(frozen=True, slots=True)
class Residual:
    layer: Layer
    shortcut: Layer

    def __call__(self, values: Array) -> Array:
        return self.layer(values) + self.shortcut(values)


@dataclass(frozen=True, slots=True)
class Head:
    output: str
    """The name of the tensor that the task's processor reads."""
    pooling: Sequence[str]
    """The modes whose vectors are concatenated. With none, the layers run on every token."""
    layers: Sequence[Layer]

    def __call__(self, states: Array, prompt_length: int = 0) -> Tensors:
        """Take the states of a row's own tokens. The pooling leaves out the first `prompt_length`."""
        values = states
        if self.pooling:
            values = np.concatenate([_pool(mode, states, prompt_length) for mode in self.pooling])
        for layer in self.layers:
            values = layer(values)
        return {self.output: values}


def _pool(mode: str, states: Array, skipped: int) -> Array:
    counted, pooled = states[skipped:], np.zeros(states.shape[1], np.float32)
    match mode if len(counted) else None:
        case "cls":
            pooled = counted[0]
        case "lasttoken":
            pooled = counted[-1]
        case "max":
            pooled = counted.max(0)
        case "weightedmean":
            positions = np.arange(skipped + 1, len(states) + 1, dtype=np.float32)
            pooled = positions @ counted / positions.sum()
        case "mean_sqrt_len_tokens":
            pooled = counted.sum(0) / math.sqrt(len(counted))
        case "mean":
            pooled = counted.sum(0) / len(counted)
    return pooled
