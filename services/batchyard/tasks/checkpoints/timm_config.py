"""Reads the labels and the image transform from a timm checkpoint's config.json, without importing timm."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from batchyard.tasks.checkpoints.config import as_load_error, missing_package_error, read_config

_IMAGENETS = {
    1000: "imagenet",
    11221: "imagenet21k_miil",
    11821: "imagenet12k",
    21841: "imagenet22k",
    21842: "imagenet22k_ms",
    21843: "imagenet21k_goog",
}
"""The ImageNet variants by their number of classes, which is the only sign of what a checkpoint learnt."""


def is_timm(config: Mapping[str, Any]) -> bool:
    return "pretrained_cfg" in config


def read(folder: Path) -> Mapping[str, Any] | None:
    """Return the checkpoint's `pretrained_cfg`, or None if it is not a timm checkpoint."""
    config = read_config(folder / "config.json", required=False)
    return config["pretrained_cfg"] if is_timm(config) else None


def labels(config: Mapping[str, Any]) -> dict[str, str]:
    names, dataset = config.get("label_names"), _IMAGENETS.get(config.get("num_classes", 0))
    if not names and dataset:
        spec = find_spec("timm")
        if not (spec and spec.origin):
            raise missing_package_error("timm")
        folder = Path(spec.origin).parent / "data" / "_info"
        with as_load_error("ImageNet labels"):
            lines = (folder / "imagenet_synset_to_lemma.txt").read_text().splitlines()
            lemmas = dict(line.split("\t") for line in lines)
            names = [lemmas[synset] for synset in (folder / f"{dataset}_synsets.txt").read_text().split()]
    numbered = names.items() if isinstance(names, dict) else enumerate(names or ())
    return {str(number): name for number, name in numbered}


class TimmTransform:
    """Scales an image to a little over the network's size, and crops the centre."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        with as_load_error("pretrained_cfg"):
            channels, height, width = config.get("input_size") or (3, 224, 224)
            self._mode, self._size = "L" if channels == 1 else "RGB", (width, height)
            self._outer = [math.floor(side / (config.get("crop_pct") or 0.875)) for side in self._size]
            self._fit = config.get("crop_mode") or "center"
            self._filter = Image.Resampling[(config.get("interpolation") or "bicubic").upper()]
            self._mean = np.array(config.get("mean") or (0.485, 0.456, 0.406), np.float32)
            deviation = np.array(config.get("std") or (0.229, 0.224, 0.225), np.float32)
            levels = np.arange(256, dtype=np.float32)[:, None].repeat(len(self._mode), axis=1) / 255
            self.table: NDArray[np.float32] = np.ascontiguousarray(((levels - self._mean) / deviation).T)
            """The normalised value of each of the 256 levels, for each channel."""

    def fit(self, image: Image.Image) -> Image.Image:
        if image.mode != self._mode:  # Converting copies the image even if it has the mode already.
            image = image.convert(self._mode)
        scaled = image.resize(self._scaled(*image.size), self._filter)
        border = tuple(round(255 * each) for each in self._mean.tolist()) if self._fit == "border" else 0
        cut = Image.new(self._mode, self._size, border)
        margins = [inner - side for inner, side in zip(self._size, scaled.size, strict=True)]
        left, top = (margin // 2 if margin > 0 else round(margin / 2) for margin in margins)
        cut.paste(scaled, (left, top))
        return cut

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        across, down = self._outer
        if self._fit == "squash":
            return across, down
        if self._fit != "border" and across == down:
            short = min(width, height)
            return across * width // short, down * height // short
        ratio = (max if self._fit == "border" else min)(width / across, height / down)
        return max(round(width / ratio), 1), max(round(height / ratio), 1)
