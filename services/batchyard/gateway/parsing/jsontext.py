"""JSON as clients and shells write it: its encodings, and its usual faults in words."""

import codecs
import json
import re
from encodings import aliases, normalize_encoding
from typing import Any, TypeVar

import msgspec

from batchyard.errors import MalformedRequest, UnsupportedEncoding
from batchyard.gateway.parsing import outline

MAX_DEPTH = 500
"""Half of what Python can recurse, as the workers must to parse it."""
SHAPE = 'send {"inputs": …, "parameters": {…}}'

_PIECE = 2**20
_PADDING = b" \t\r\n\x00\x1a"
"""C programs end text with a NUL, and DOS tools with a Ctrl-Z."""
_CHARSETS = frozenset(aliases.aliases.values())
"""Python has other codecs too, some of which take quadratic time."""

_SHELL = "put the JSON in a file, and with curl write -d @FILE"
_FAULTS = {
    rb"-?(?i:nan|inf)": "JSON has no NaN or Infinity: send null or a string",
    rb"True|False|None": "write true, false and null in lower case",
    rb"'|\xe2\x80[\x98\x99\x9c\x9d]": "strings take plain double quotes",
    rb"```": "remove the Markdown fence",
    rb"/[/*]|#": "JSON has no comments",
    rb'\\"': f"this shell has kept the backslashes: {_SHELL}",
    rb"(?:inputs|parameters)\s*:": f"the shell has removed the double quotes: {_SHELL}",
}
_ESCAPE = re.compile(
    rb"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>\\u[dD][89a-fA-F]\w\w)|\\.", re.DOTALL
)

T = TypeVar("T")


def as_utf8(body: bytes, charset: str, what: str) -> bytes:
    """The content outranks the label, which is often a library's default."""
    encoding = json.detect_encoding(body)
    if encoding.startswith("utf-8"):
        text = body.removeprefix(codecs.BOM_UTF8)
        if (fault := first_not_utf8(text)) is not None:
            text = _recode(text, _declared(charset, what, fault), what)
    else:
        text = _recode(body, encoding, what)
    text = text.rstrip(_PADDING)
    return text[1:-1] if text.startswith(b"'{") and text.endswith(b"}'") else text  # cmd.exe keeps them


def first_not_utf8(content: bytes) -> int | None:
    """The place of the first byte that is not UTF-8. It decodes in pieces, to make no copy of the whole."""
    at, view = 0, memoryview(content)
    try:
        while at < len(content):
            at += codecs.utf_8_decode(view[at : at + _PIECE], "strict", at + _PIECE >= len(content))[1]
    except UnicodeDecodeError as error:
        return at + error.start
    return None


def as_text(content: bytes, charset: str, what: str) -> bytes:
    """Plain text in UTF-8."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _recode(content, json.detect_encoding(content), what)
    if (fault := first_not_utf8(content)) is not None:
        return _recode(content, _declared(charset, what, fault), what)
    return content.removeprefix(codecs.BOM_UTF8)


def _declared(charset: str, what: str, fault: int) -> str:
    """The codec that a label names, for content whose byte `fault` is not UTF-8."""
    name = normalize_encoding(charset[:40].lower())
    name = aliases.aliases.get(name, name)
    if name in ("", "utf_8", "ascii"):
        raise MalformedRequest(
            f"{what} is not UTF-8 (byte {fault}): send UTF-8, or name the encoding as in "
            "Content-Type: application/json; charset=windows-1252"
        )
    if name not in _CHARSETS or name.endswith(("_codec", "_13", "mbcs")):
        raise UnsupportedEncoding(f"the charset {charset[:40]!r} is unknown: send UTF-8")
    return name


def _recode(content: bytes, encoding: str, what: str) -> bytes:
    try:
        return content.decode(encoding).encode()
    except UnicodeError:
        name = encoding.upper().replace("_", "-")
        raise MalformedRequest(f"{what} seems to be {name}, but is not valid as that: send UTF-8") from None


def decode(decoder: "msgspec.json.Decoder[T]", text: bytes, what: str, shape: str = SHAPE) -> T:
    if outline.is_deeper(text, MAX_DEPTH):
        raise MalformedRequest(f"{what} is nested too deeply: JSON may have {MAX_DEPTH} levels")
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        advice = "it is encoded twice, as a string of JSON" if text.startswith(b'"{') else shape
        reason = repr(str(error)[:200])[1:-1]  # it quotes the caller's keys
        raise MalformedRequest(f"{what} has the wrong shape ({reason}): {advice}") from None
    except msgspec.DecodeError as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        if advice := _advice(text, reason):
            reason += f"; {advice}"
        raise MalformedRequest(f"{what} is not valid JSON: {reason}") from None


def _advice(text: bytes, reason: str) -> str:
    place = re.search(r"\(byte (\d+)\)", reason)
    at = int(place[1]) if place else len(text)
    if text.startswith(b"'{"):
        return f"cmd.exe does not take single quotes: {_SHELL}"
    if text.startswith(b"@"):
        return "it is a file's name, which this client does not open"
    if "trailing characters" in reason:
        return 'send one object, with a list as its "inputs" if there are several'
    if "escaped character" in reason:
        return "a backslash in a string is written \\\\"
    if any(escape["lone"] for escape in _ESCAPE.finditer(text[max(at - 18, 0) : at + 12])):
        return "a string holds half of a surrogate pair, as when text is cut in the middle of an emoji"
    for pattern, advice in _FAULTS.items():
        if re.match(pattern, text[at : at + 20]):
            return advice
    if "invalid character" in reason and min(text[max(at - 1, 0) : at + 1], default=32) < 32:
        return "a line break or a tab in a string is written \\n or \\t"
    return ""


def refuse_rival_keys(text: bytes, what: str) -> None:
    """Parsers differ on which of two values counts. This one builds every object, so bound the text."""

    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        kept = dict(pairs)
        if len(kept) < len(pairs):
            for key, value in pairs:
                if kept[key] != value:
                    raise MalformedRequest(f"{what} has the key {key[:80]!r} twice, with different values")
        return kept

    json.loads(text.decode(), object_pairs_hook=once, parse_int=str.encode)  # long numbers are slow to read
