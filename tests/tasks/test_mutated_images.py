"""Searches, with fixed seeds, for an input that makes the image decoder do anything but answer or refuse."""

import base64

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.errors import InvalidInput
from batchyard.tasks.media.base64_input import unwrap
from batchyard.tasks.media.decode_image import read_image
from tests.checkpoints import encoded
from tests.tasks import pictures

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore:::PIL")]

SMALL = pictures.CAT.resize((16, 16))
PROFILE = pictures.rgb_profile(pictures.ADOBE_RGB, lambda values: values**2.2)
FILES = {
    **{
        each: encoded(SMALL, each)
        for each in ("WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "ICO", "PPM")
    },
    "JPEG": encoded(SMALL, "JPEG", progressive=True),
    "JPEG with a profile": encoded(SMALL, "JPEG", icc_profile=PROFILE),
    "PNG": encoded(SMALL.convert("P"), transparency=0),
    "HEIC": pictures.heic(SMALL),
}
PIECES = [
    *("data:", "image/png", ";base64", ",", "b'", "'", '"', " ", "\n", "\\n", "=", "+", "-", "%", "%2B"),
    *("\ud83d", "\ufeff", "\0", "/9j/", "iVBORw0KGgo", base64.b64encode(FILES["PNG"]).decode()),
]


def assert_read_or_refused(sent):
    try:
        assert read_image(sent).mode == "RGB"
    except InvalidInput as error:
        assert str(error).encode()


@pytest.mark.parametrize("file", FILES.values(), ids=FILES)
@seeded
@given(
    st.lists(st.tuples(st.integers(0, 500), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=4)
)
def test_a_mutated_file_is_read_or_refused(file, edits):
    data = bytearray(file)
    for at, removed, added in edits:
        data[at : at + (removed or len(added))] = added
    assert_read_or_refused(bytes(data))


@settings(seeded, max_examples=200)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
def test_any_wrapping_is_read_or_refused(text):
    assert_read_or_refused(text)
    assert_read_or_refused(text.encode(errors="surrogatepass"))


@settings(seeded, max_examples=300)
@given(st.binary(max_size=300), st.sampled_from(["+/", "-_", " /"]), st.booleans(), st.booleans())
def test_base64_of_any_bytes_comes_back_as_those_bytes(rest, alphabet, padded, prefixed):
    data = b"GIF89a" + rest
    text = base64.b64encode(data, alphabet.encode()).decode()
    text = text if padded else text.rstrip("=")
    assert unwrap(f"data:;base64,{text}" if prefixed else text) == ("GIF", data)
