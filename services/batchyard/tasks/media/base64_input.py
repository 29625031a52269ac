"""Extracts a file from base64 or a `data:` URL, in all the ways that people and tools write them."""

import binascii
import re
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from batchyard.errors import InvalidInput
from batchyard.tasks.media.file_formats import as_text, format_of


class Medium(NamedTuple):
    """The words for what a model takes, in the forms that error messages need."""

    noun: str
    one: str
    many: str

    @property
    def how(self) -> str:
        return f"send {self.one} as raw bytes, an upload, base64 or a data: URL"


IMAGE, AUDIO = Medium("image", "an image", "images"), Medium("audio", "audio", "audio")

_MAX_LAYERS = 3
"""People add a prefix to a URL that already has one, and encode data that is already base64."""
_HEAD = 4096
_SPACE = b" \t\r\n\v\f"
_DATA_URL = r"data:(?:[\w.+-]+\\?/[\w.+*-]+)?((?:; ?[^,;\s]+)*),"
_HEADER = re.compile(_DATA_URL.encode(), re.IGNORECASE)
_LOOSE_HEADER = re.compile(rf"""\ufeff?\s*(?:b?["'])?{_DATA_URL}""", re.IGNORECASE)
_PATH = re.compile(
    rb"[^\n]{1,300}\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif|heic|wav|mp3|flac|ogg|opus|m4a|webm)\s*",
    re.IGNORECASE,
)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(text: str) -> bool:
    return _LOOSE_HEADER.match(text, 0, _HEAD) is not None


def unwrap(sent: bytes | str, medium: Medium = IMAGE) -> tuple[str, bytes]:
    """Return the name of the file's format, and its bytes. Raises InvalidInput if there is no file."""
    if isinstance(sent, bytes) and (name := format_of(sent)):
        return name, sent
    if not sent:
        raise InvalidInput(f"the input is empty: {medium.how}")
    text = original = sent if isinstance(sent, str) else as_text(sent)
    for _ in range(_MAX_LAYERS):
        if text is None:
            break
        data = _decode_layer(text.removeprefix("\ufeff").encode(errors="replace"), medium)
        if data is None:
            break
        if name := format_of(data):
            return name, data
        text = as_text(data)
    raise InvalidInput(f"{_explain_mistake(sent, original, medium)}: {medium.how}")


def _explain_mistake(sent: bytes | str, text: str | None, medium: Medium) -> str:
    """Say why the input holds no file."""
    head = (sent[:_HEAD] if isinstance(sent, bytes) else sent[:_HEAD].encode(errors="replace")).lstrip()
    if head.startswith(("\ufffdPNG".encode(), "\ufffd".encode() * 3, "\x89PNG".encode(), "ÿØÿ".encode())):
        return f"the {medium.noun}'s bytes were damaged by being handled as text"
    if text is None:
        return f"this is not a known {medium.noun} format"
    if head.startswith((b"b'\\x", b'b"\\x')):
        return "this is how Python prints bytes, not the bytes themselves"
    if head.strip(b"\"'").lower().startswith((b"http://", b"https://", b"blob:", b"file://", b"s3://")):
        return "the server does not fetch URLs"
    if is_data_url(text):
        return f"the data: URL holds no known {medium.noun} format"
    if _PATH.fullmatch(head):
        return "this is a file's name, not its content (with curl, write --data-binary @PATH)"
    if name := format_of(head):
        return f"this model takes {medium.many}, not {name} text"
    if isinstance(sent, bytes):
        return (
            f'the body is text, not {medium.one} (a model that takes text too takes it as {{"inputs": "…"}})'
        )
    return f"this model takes {medium.many}, not text"


def _decode_layer(text: bytes, medium: Medium) -> bytes | None:
    """Remove one layer of encoding, or return None if the text is not encoded."""
    text = _unquoted(text)
    header = _HEADER.match(text, 0, _HEAD)
    if header:
        text = _percent_decoded(text[header.end() :])
        if not header[1].lower().endswith(b"base64") or is_data_url(text[:_HEAD].decode(errors="replace")):
            return text
        text = _unquoted(text)
    else:
        text = _percent_decoded(text)
        if _HEADER.match(text, 0, _HEAD):
            return text
    if b"\\" in text:  # Undo the escapes of Python's repr and of JSON.
        text = text.replace(b"\\n", b"\n").replace(b"\\r", b"\r").replace(b"\\/", b"/")
    digits = _restore_pluses(text).translate(_URL_SAFE, _SPACE).rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        if header or _begins_as_a_file(digits):
            raise InvalidInput(
                f"the {medium.noun} is not valid base64: {_explain_bad_base64(digits)}"
            ) from None
        return None


def _unquoted(text: bytes) -> bytes:
    """Remove surrounding quotes. Spaces at the end are kept, because they may have been pluses."""
    text = text.lstrip()
    if opening := re.match(rb"""b?(["'])""", text):
        return text[opening.end() :].rstrip().removesuffix(opening[1]).lstrip()
    return text


def _percent_decoded(text: bytes) -> bytes:
    if b"%" not in text:
        return text
    # It is decoded in pieces, because the library makes an object for each escape.
    return b"".join(unquote_to_bytes(piece[0]) for piece in re.finditer(rb"(?s).{1,65536}[^%]*", text))


def _restore_pluses(text: bytes) -> bytes:
    """Turn spaces back into the `+` that a form replaced, unless they only break the text into lines."""
    if b" " not in text or any(sign in text for sign in (b"+", b"-", b"_")):
        return text
    inner = text.rstrip()
    if _is_in_lines(inner):
        return text
    restored = inner.replace(b" ", b"+").translate(None, _SPACE)
    missing = -len(restored) % 4
    if restored.endswith(b"="):
        return text if missing else restored
    ends_in_pluses = missing < 3 and text.startswith(b" " * missing, len(inner))
    return restored + b"+" * missing if ends_in_pluses else restored


def _is_in_lines(text: bytes) -> bool:
    """Return whether white space comes only at even steps, as when a shell has joined lines with spaces."""
    *lines, last = text[:65536].split() or [b""]
    widths = {len(line) for line in lines}
    is_even = len(widths) == 1 and len(last) <= len(lines[0])
    return is_even and (len(lines) > 2 or len(lines[0]) in (60, 64, 76))


def _begins_as_a_file(digits: bytes) -> bool:
    try:
        return format_of(binascii.a2b_base64(digits[:32], strict_mode=True)) is not None
    except binascii.Error:
        return False


def _explain_bad_base64(digits: bytes) -> str:
    stray = re.search(rb"[^A-Za-z0-9+/]", digits)
    if not stray:
        return "it is cut short, or a character is missing"
    if stray[0] == b"=":
        return "it has padding in the middle, so encode the whole file in one piece"
    return f"it has {stray[0].decode('latin-1')!a} after {stray.start():,} characters"
