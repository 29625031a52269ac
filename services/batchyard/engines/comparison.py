"""Checks that one engine's outputs are close enough to another's."""

from collections.abc import Sequence

import numpy as np

from batchyard.engines.interface import Tensors

TOLERANCES = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""The largest difference allowed, as a share of a call's largest output."""
INT8_TOLERANCE = 0.3
"""The largest norm of the error over all calls, as a share of the outputs' norm.

int8 rounding moves every value, so a bound on single values would be too strict.
"""


def differing(calls: Sequence[tuple[Tensors, Tensors]], precision: str) -> str | None:
    """Return the name of an output that differs too much. Each call is a pair of (found, expected)."""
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
