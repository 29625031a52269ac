"""Decodes what a caller sent into the image that a viewer would show."""

import math
from contextlib import suppress

from PIL import ExifTags, Image, ImageFile

from batchyard.errors import InvalidInput
from batchyard.tasks.base.parameters import kind_of
from batchyard.tasks.media.base64_input import IMAGE, unwrap
from batchyard.tasks.media.colours import ColourConverter
from batchyard.tasks.media.image_files import open_image, too_many_pixels, too_much_metadata

WORKING_PIXELS = 25_000_000
"""A larger image is shrunk as it is decoded, because a checkpoint's processor makes several copies of it."""

_BAND_ROWS = 64
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(sent: object) -> Image.Image:
    """Return the upright sRGB image in bytes, base64 or a `data:` URL. Raises InvalidInput."""
    return read_sized_image(sent)[0]


def read_sized_image(sent: object) -> tuple[Image.Image, tuple[int, int]]:
    """Also return the image's upright width and height as it was sent, since a huge one is shrunk."""
    if not isinstance(sent, bytes | str):
        raise InvalidInput(f"this model cannot take {kind_of(sent)}: {IMAGE.how}")
    name, data = unwrap(sent)
    try:
        file = open_image(name, data)
        was_huge, (short, long) = _shrink_factor(file) > 1, sorted(file.size)
        image = _upright(_decoded(file), file)
        size = (long, short) if image.width > image.height else (short, long)
        return image, size if was_huge else image.size
    except InvalidInput:
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except MemoryError:
        raise InvalidInput("the image is too large for this server's memory: scale it down") from None
    except Exception as error:  # Each of Pillow's decoders raises its own exception types.
        if "MAX_TEXT" in str(error):
            raise too_much_metadata() from None
        raise InvalidInput(f"the {name} image is damaged, or of a kind that is not read: {error}") from None


def _decoded(file: ImageFile.ImageFile) -> Image.Image:
    if file.format == "JPEG" and (factor := _shrink_factor(file)) > 1:
        factor = 2 if factor == 2 else 4  # JPEG's decoder can skip detail, by powers of two.
        file.draft(None, (file.width // factor, file.height // factor))
    converter = ColourConverter(file)
    if (factor := _shrink_factor(file)) == 1:
        return converter.convert_to_srgb(file)
    # It is shrunk one band at a time, so that no second copy of the whole image is made.
    small = Image.new("RGB", (math.ceil(file.width / factor), math.ceil(file.height / factor)))
    for top in range(0, small.height, _BAND_ROWS):
        band = file.crop((0, top * factor, file.width, min((top + _BAND_ROWS) * factor, file.height)))
        small.paste(converter.convert_to_srgb(band).reduce(factor), (0, top))
    return small


def _shrink_factor(image: Image.Image) -> int:
    """Return the number by which both sides must be divided to fit in `WORKING_PIXELS`."""
    return math.ceil(math.sqrt(image.width * image.height / WORKING_PIXELS))


def _upright(image: Image.Image, file: ImageFile.ImageFile) -> Image.Image:
    """Apply the EXIF orientation. A decoder that does so itself, as for TIFF and HEIC, clears the tag."""
    turn = None
    with suppress(Exception):  # Viewers still show an image whose metadata is damaged.
        turn = _TO_UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)
