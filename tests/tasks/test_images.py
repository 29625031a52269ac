import base64
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image

from batchyard.errors import InvalidInput
from batchyard.tasks.images import read_image
from tests.checkpoints import encoded, photo, picture

CAT = picture().resize((61, 40))
PNG = encoded(CAT)
BASE64 = base64.b64encode(PNG).decode()


def difference(sent, expected):
    return np.abs(np.asarray(read_image(sent), float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    "sent",
    [
        PNG,
        BASE64,
        base64.b64encode(PNG + b"\0" * (1 - len(PNG) % 3 + 3)).decode().rstrip("="),
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode(),
        f"data:image/png;base64,{BASE64}",
        f"data:;base64,{BASE64}",
        f"data:image/png,{quote(PNG)}",
    ],
    ids=["bytes", "base64", "unpadded", "in lines", "url-safe", "data URL", "no type", "percent-encoded"],
)
def test_every_wrapping_gives_the_same_picture(sent):
    assert difference(sent, CAT) == 0


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        ("JPEG", "CMYK"),
        ("JPEG", "L"),
        ("WEBP", "RGB"),
        ("GIF", "P"),
        ("BMP", "1"),
        ("TIFF", "RGB"),
        ("AVIF", "RGB"),
    ],
)
def test_formats_and_modes_that_people_save_are_read(format, mode):
    assert difference(encoded(CAT.convert(mode), format), CAT.convert(mode)) < 6


def test_a_phone_photo_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert difference(encoded(CAT.rotate(90, expand=True), exif=exif), CAT) == 0


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0}), ("RGB", {"transparency": (0, 0, 0)})],
)
def test_transparent_pixels_are_white(mode, options):
    assert read_image(encoded(Image.new(mode, (4, 4), 0), **options)).getpixel((0, 0)) == (255, 255, 255)


def test_deep_images_are_scaled_not_clipped():
    grey = CAT.convert("L")
    assert difference(encoded(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey) == 0
    assert difference(encoded(Image.fromarray(np.asarray(grey, np.float32) / 255), "TIFF"), grey) == 0


REFUSED = {
    "cut short": (photo()[:3000], "damaged"),
    "no bytes": (b"", "not a known image format"),
    "other bytes": (b"hello", "not a known image format"),
    "PostScript": (encoded(CAT, "EPS"), "not a known image format"),
    "text": ("what is this?", "takes images, not text"),
    "text that is base64": ("cats", "takes images, not text"),
    "a URL": ("https://example.invalid/cat.jpg", "does not fetch URLs"),
    "a bad data URL": ("data:image/png;base64,!!", "not valid base64"),
    "an object": ({"image": BASE64}, "cannot take an object"),
    "a sliver": (encoded(Image.new("1", (1, 5000))), "1x5000"),
    "too many pixels": (encoded(Image.new("1", (9000, 9000))), "more than 80,000,000 pixels"),
}


@pytest.mark.parametrize(("sent", "message"), REFUSED.values(), ids=REFUSED)
def test_what_is_no_usable_image_is_told_why(sent, message):
    with pytest.raises(InvalidInput, match=message):
        read_image(sent)
