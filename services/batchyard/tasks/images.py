"""Turns what a caller sent into the picture that a viewer would show, and that into pixel values."""

import base64
import io
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from batchyard.errors import InvalidInput, LoadError
from batchyard.tasks.builtin import kind_of
from batchyard.tasks.remote_code import from_pretrained

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "ICO", "PPM")
"""Not all that Pillow reads: for some of the rest it would run another program on a caller's bytes."""
MAX_PIXELS = 80_000_000
MAX_ASPECT = 200
"""Scaling the short side of a sliver up to the model's size would take gigabytes."""

_DATA_URL = re.compile(r"data:(?:[\w.+-]+/[\w.+-]+)?((?:;[^,;\s]+)*),", re.IGNORECASE)
_HOW = "send an image as raw bytes, an upload, base64 or a data: URL"


class ImageProcessor:
    """The checkpoint's own resizing and normalisation."""

    def __init__(self, folder: Path, trusted: bool) -> None:
        if not any(
            (folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json")
        ):
            raise LoadError(f"the checkpoint has no preprocessor_config.json in {folder}")
        with from_pretrained("image processor", folder, trusted) as options:
            from transformers import AutoImageProcessor

            # Left to choose, transformers resizes differently when torchvision is installed.
            self._processor = AutoImageProcessor.from_pretrained(folder, backend="pil", **options)

    def __call__(self, image: Image.Image) -> NDArray[np.float32]:
        return np.asarray(self._processor(images=image)["pixel_values"][0], np.float32)


def is_data_url(text: str) -> bool:
    return _DATA_URL.match(text) is not None


def read_image(sent: object) -> Image.Image:
    """The upright RGB picture in bytes, base64 or a `data:` URL."""
    if not isinstance(sent, bytes | str):
        raise InvalidInput(f"this model cannot take {kind_of(sent)}: {_HOW}")
    data = _unwrap(sent) if isinstance(sent, str) else sent
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        _check_size(*image.size)
        image.load()
        with suppress(Exception):  # viewers show a picture whose metadata is damaged
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except InvalidInput:
        raise
    except UnidentifiedImageError:
        what = (
            "this model takes images, not text"
            if isinstance(sent, str)
            else "this is not a known image format"
        )
        raise InvalidInput(f"{what}: {_HOW} (JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF)") from None
    except Image.DecompressionBombError:
        raise InvalidInput(f"the image has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise InvalidInput(f"the image is damaged: {error}") from None


def _unwrap(text: str) -> bytes:
    if text.startswith(("http://", "https://")):
        raise InvalidInput(f"the server does not fetch URLs: {_HOW}")
    if header := _DATA_URL.match(text):
        body = unquote_to_bytes(text[header.end() :])
        if not header[1].lower().endswith(";base64"):
            return body
    else:
        body = text.encode(errors="replace")
    body = b"".join(body.split()).rstrip(b"=")
    try:
        return base64.b64decode(body + b"=" * (-len(body) % 4), altchars=b"-_", validate=True)
    except ValueError:
        what = "the data: URL is not valid base64" if header else "this model takes images, not text"
        raise InvalidInput(f"{what}: {_HOW}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InvalidInput(f"the image has more than {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise InvalidInput(
            f"the image is {width}x{height}: a side may be at most {MAX_ASPECT} times the other"
        )


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _as_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    customary = [65535] if image.mode.startswith("I;16") else [1, 255, 65535]
    white = next((level for level in customary if values.max() <= level), values.max())
    if (clear := image.info.get("transparency")) is not None:
        values = np.where(values == clear, white, values)
    return Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
