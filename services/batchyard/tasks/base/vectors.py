"""Shortens and normalises an embedding, or each row of a matrix of them, as the parameters ask."""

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
    dimensions, requested = read_count(parameters, "dimensions"), parameters.get("normalize")
    if dimensions and dimensions > (width := vector.shape[-1]):
        raise InvalidInput(f"dimensions may be {width} at most, which is all that this model's vectors have")
    shortened = vector[..., :dimensions]
    return unit(shortened) if (normalize if requested is None else requested) else shortened


def unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.linalg.norm(vector, axis=-1, keepdims=True)
    return np.asarray(vector / np.maximum(lengths, 1e-12))
