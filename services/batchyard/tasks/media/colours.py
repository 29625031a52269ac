"""Converts an image's pixels, of any mode, depth and colour space, to 8-bit sRGB on a white background."""

import io
import itertools
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFile, TiffImagePlugin

from batchyard.tasks.media.image_files import MAX_METADATA_BYTES

_PROFILE_SPACES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_LEVELS = range(0, 256, 15)


class ColourConverter:
    """Converts the pixels of one file. Making it decodes the file, and it can then convert part by part."""

    def __init__(self, image: ImageFile.ImageFile) -> None:
        # Decoding discards the packing, so it is read first.
        packing = image.tile[0].args if image.format == "PNG" and image.tile else None
        image.load()
        if "transparency" in image.info:
            image.info["transparency"] = _as_decoded(image.info["transparency"], packing)
        is_deep = image.mode == "F" or image.mode.startswith("I")
        self._range = _black_and_white(image) if is_deep else None
        self._space = "CMYK" if image.mode == "CMYK" else "L" if image.mode[0] in "1LIF" else "RGB"
        profile = image.info.get("icc_profile")
        # As in a viewer, a profile that cannot be for these pixels is ignored.
        fits = (
            isinstance(profile, bytes)
            and len(profile) <= MAX_METADATA_BYTES
            and _PROFILE_SPACES.get(profile[16:20]) == self._space
            and image.mode != "LAB"
        )
        self._transform = _to_srgb(profile, self._space) if fits else None

    def convert_to_srgb(self, image: Image.Image) -> Image.Image:
        if self._range:
            image = _as_eight_bits(image, *self._range)
        opacity = None
        if image.has_transparency_data:
            image = image.convert("RGBA")
            opacity = image.getchannel("A")
        if self._transform:
            image = self._transform.apply(_in_mode(image, self._space))
        image = _in_mode(image, "RGB")
        return Image.composite(image, Image.new("RGB", image.size, "white"), opacity) if opacity else image


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _as_decoded(transparent: Any, packing: object) -> Any:
    """Scale a PNG's transparent colour to 8 bits, which Pillow does only for the pixels."""
    if packing == "RGB;16B":
        return tuple(value >> 8 for value in transparent)
    return transparent * {"L;2": 85, "L;4": 17}[packing] if packing in ("L;2", "L;4") else transparent


def _black_and_white(image: ImageFile.ImageFile) -> tuple[float, float]:
    """Return the pixel values that mean black and white in an image of more than 8 bits."""
    tags: Any = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        white = 4095.0 if tags.get(TiffImagePlugin.BITSPERSAMPLE) == (12,) else 65535.0
    else:  # The file does not say, so white is the first customary level that holds all the values.
        values = np.asarray(image)
        most = float(values.max(where=np.isfinite(values), initial=0))
        overshot = image.mode == "F" and most < 2  # Filters leave values a little above 1.
        white = 1 if overshot else next((level for level in (1, 255, 65535) if most <= level), most)
    is_negative = image.mode != "I" and tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    return (white, 0) if is_negative else (0, white)


def _as_eight_bits(image: Image.Image, black: float, white: float) -> Image.Image:
    """Scale an image to 8 bits. Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.nan_to_num(np.asarray(image, np.float32)).clip(0, max(black, white))
    grey = Image.fromarray(((values - black) * (255 / (white - black))).round().astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from a colour profile to sRGB, or None if it is damaged or is sRGB already."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    chart = Image.fromarray(np.array([list(itertools.product(_LEVELS, repeat=3))], np.uint8)).convert(mode)
    change = np.asarray(transform.apply(chart), np.int16) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None
