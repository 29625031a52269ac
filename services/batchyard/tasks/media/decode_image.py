"""Turns what a caller sent into the picture that a viewer would show."""

import math
from contextlib import suppress

from PIL import ExifTags, Image, ImageFile

from batchyard.errors import InvalidInput
from batchyard.tasks.base.parameters import kind_of
from batchyard.tasks.media.base64_input import IMAGE, unwrap
from batchyard.tasks.media.colours import ColourConverter
from batchyard.tasks.media.image_files import open_image, too_many_pixels, too_much_metadata

WORKING_PIXELS = 25_000_000
"""A larger picture is shrunk as it is read: a checkpoint's processor makes several copies of it."""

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
    """The upright sRGB picture in bytes, base64 or a `data:` URL."""
    return read_sized_image(sent)[0]


def read_sized_image(sent: object) -> tuple[Image.Image, tuple[int, int]]:
    """With its upright width and height as it was sent, since a huge one is shrunk."""
    if not isinstance(sent, bytes | str):
        raise InvalidInput(f"this model cannot take {kind_of(sent)}: {IMAGE.how}")
    name, data = unwrap(sent)
    try:
        file = open_image(name, data)
        was_huge, (short, long) = _excess(file) > 1, sorted(file.size)
        picture = _upright(_decoded(file), file)
        size = (long, short) if picture.width > picture.height else (short, long)
        return picture, size if was_huge else picture.size
    except InvalidInput:
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except MemoryError:
        raise InvalidInput("the image is too large for this server's memory: scale it down") from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        if "MAX_TEXT" in str(error):
            raise too_much_metadata() from None
        raise InvalidInput(f"the {name} image is damaged, or of a kind that is not read: {error}") from None


def _decoded(file: ImageFile.ImageFile) -> Image.Image:
    if file.format == "JPEG" and (factor := _excess(file)) > 1:
        factor = 2 if factor == 2 else 4  # its decoder can skip the detail, by powers of two
        file.draft(None, (file.width // factor, file.height // factor))
    colours = ColourConverter(file)
    if (factor := _excess(file)) == 1:
        return colours.shown(file)
    # A band at a time, so that no second copy of the whole is made.
    small = Image.new("RGB", (math.ceil(file.width / factor), math.ceil(file.height / factor)))
    for top in range(0, small.height, _BAND_ROWS):
        band = file.crop((0, top * factor, file.width, min((top + _BAND_ROWS) * factor, file.height)))
        small.paste(colours.shown(band).reduce(factor), (0, top))
    return small


def _excess(image: Image.Image) -> int:
    """What both sides have to be divided by."""
    return math.ceil(math.sqrt(image.width * image.height / WORKING_PIXELS))


def _upright(picture: Image.Image, file: ImageFile.ImageFile) -> Image.Image:
    """A decoder that turns the picture itself, as those of TIFF and HEIC do, also clears the orientation."""
    turn = None
    with suppress(Exception):  # viewers show a picture whose metadata is damaged
        turn = _TO_UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)
