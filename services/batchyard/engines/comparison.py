"""Whether one engine's outputs pass for another's."""

from collections.abc import Sequence

import numpy as np

from batchyard.engines.interface import Tensors

TOLERANCES = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""The largest difference allowed, as a share of a call's largest output."""
INT8_TOLERANCE = 0.3
"""Rounding moves every value, so this bounds the error's length over all calls, against the outputs'."""


def differing(calls: Sequence[tuple[Tensors, Tensors]], precision: str) -> str | None:
    """The name of an output that is not close enough. Each call has what was found, and what is right."""
    for name in calls[0][1]:
        pairs = [(found[name], right[name]) for found, right in calls]
        if any(found.shape != right.shape for found, right in pairs):
            return name
        if precision == "int8":
            found, right = (np.concatenate(each, axis=None) for each in zip(*pairs, strict=True))
            is_close = bool(np.linalg.norm(found - right) <= INT8_TOLERANCE * np.linalg.norm(right))
        else:
            share = TOLERANCES[precision]
            is_close = all(np.allclose(a, b, rtol=0, atol=share * np.abs(b).max()) for a, b in pairs)
        if not is_close:
            return name
    return None
