"""The last step of every embedding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard.errors import InvalidInput
from batchyard.tasks.base.parameters import read_choice, read_count, read_flag

PARAMETERS = ("normalize", "dimensions", "encoding_format")


def check(parameters: Mapping[str, Any]) -> None:
    read_flag(parameters, "normalize")
    read_count(parameters, "dimensions")
    read_choice(parameters, "encoding_format", ("float",))


def finish(
    vector: NDArray[np.float32], parameters: Mapping[str, Any], *, normalize: bool
) -> NDArray[np.float32]:
    """Cuts it, and then scales it. `normalize` is the default."""
    dimensions, asked = parameters.get("dimensions"), parameters.get("normalize")
    if dimensions and dimensions > len(vector):
        raise InvalidInput(
            f"dimensions may be {len(vector)} at most, which is all that this model's vectors have"
        )
    return unit(vector[:dimensions]) if (normalize if asked is None else asked) else vector[:dimensions]


def unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
