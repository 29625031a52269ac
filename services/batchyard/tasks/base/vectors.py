"""Shortens and normalises an embedding, as the request's parameters ask."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard.errors import InvalidInput
from batchyard.tasks.base.parameters import read_choice, read_count, read_flag

PARAMETERS = ("normalize", "dimensions", "encoding_format")


def check(parameters: Mapping[str, Any]) -> None:
    """Raise InvalidInput if one of `PARAMETERS` has a bad value."""
    read_flag(parameters, "normalize")
    read_count(parameters, "dimensions")
    read_choice(parameters, "encoding_format", ("float",))


def finish(
    vector: NDArray[np.float32], parameters: Mapping[str, Any], *, normalize: bool
) -> NDArray[np.float32]:
    """Shorten the vector to `dimensions`, and then normalise it. `normalize` is the checkpoint's default."""
    dimensions, requested = parameters.get("dimensions"), parameters.get("normalize")
    if dimensions and dimensions > len(vector):
        raise InvalidInput(
            f"dimensions may be {len(vector)} at most, which is all that this model's vectors have"
        )
    return (
        unit(vector[:dimensions]) if (normalize if requested is None else requested) else vector[:dimensions]
    )


def unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
