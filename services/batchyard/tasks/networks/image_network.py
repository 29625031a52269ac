"""The base class of the networks that take an image."""

from typing import Any

import torch


class ImageNetwork(torch.nn.Module):
    """Normalises images that arrive as bytes, on the device. `vision.pixel_bytes` describes the two forms.

    The table was computed in float32, and the engine casts it to the network's precision like any other
    input. So each value is rounded once, exactly as it would be if it had arrived in `pixel_values`.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        if "pixel_bytes" in inputs:
            pixels, table = inputs.pop("pixel_bytes"), inputs.pop("pixel_table")
            inputs["pixel_values"] = table.gather(2, pixels.flatten(2).long()).view_as(pixels)
        return self.run(**inputs)

    def run(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the outputs for normalised images."""
        raise NotImplementedError
