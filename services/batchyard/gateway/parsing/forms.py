"""Splits a multipart body into its parts, in memory."""

import binascii
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from batchyard.errors import MalformedRequest, TooLarge

# It warns of each malformed form, with the caller's bytes. The caller is told, and the log need not be.
logging.getLogger("python_multipart").setLevel(logging.ERROR)

MAX_OPTIONS = 32
"""Each takes microseconds to read, and a form has thousands of headers."""

_PIECE = 2**20
_FIRST_LINE = re.compile(rb"\s{0,8}--([^\r\n]{1,200})\r?\n")
_FILENAME = re.compile(rb";\s*filename\*", re.IGNORECASE)
_TRANSFER: dict[bytes, Callable[[bytes], bytes]] = {
    b"base64": binascii.a2b_base64,
    b"quoted-printable": binascii.a2b_qp,
}


@dataclass(frozen=True)
class Part:
    name: str
    filename: bytes | None
    kind: str
    """Its media type, or nothing."""
    charset: str
    content: bytes


def with_options(header: bytes) -> tuple[str, dict[bytes, bytes]]:
    """Reads a Content-Type or a Content-Disposition."""
    if header.count(b";") > MAX_OPTIONS:
        raise MalformedRequest(f"a Content-Type or Content-Disposition may have {MAX_OPTIONS} semicolons")
    kind, options = parse_options_header(header)
    return kind.decode("latin-1").strip().lower(), options


def starts_as_form(body: bytes) -> bool:
    return bool(_FIRST_LINE.match(body))


def split(body: bytes, boundary: bytes, max_parts: int) -> list[Part]:
    boundary = _boundary_of(body, boundary)
    reader = _Reader(max_parts)
    try:
        parser = reader.parser(boundary)
        for at in range(0, len(body), _PIECE):
            parser.write(body[at : at + _PIECE])
        parser.finalize()
    except FormParserError as error:
        raise MalformedRequest(f"the form cannot be read: {str(error)[:200]}") from None
    if not reader.is_closed:
        raise MalformedRequest("the form cannot be read: it is cut short, with no closing boundary")
    return reader.parts


def _boundary_of(body: bytes, named: bytes) -> bytes:
    """A Content-Type that was set by hand lacks the boundary that the client's library chose."""
    boundary, first = named, _FIRST_LINE.match(body)
    if first and first[1].rstrip() != named:
        is_empty_form = first[1] == named + b"--"
        if not is_empty_form and not (named and b"--%b\r\n" % named in body):
            boundary = first[1].rstrip()
    if not boundary:
        raise MalformedRequest("the form cannot be read: its Content-Type names no boundary")
    if first and not first[0].endswith(b"\r\n"):
        raise MalformedRequest("the form cannot be read: its lines must end in CR LF, and not in LF alone")
    return boundary


@dataclass
class _Reader:
    """Gathers parts from the parser's callbacks."""

    max_parts: int
    parts: list[Part] = field(default_factory=list)
    headers: list[tuple[bytearray, bytearray]] = field(default_factory=list)
    content: bytearray = field(default_factory=bytearray)
    is_closed: bool = False

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_begin": lambda: self.headers.append((bytearray(), bytearray())),
                "on_header_field": lambda data, start, end: self.headers[-1][0].extend(data[start:end]),
                "on_header_value": lambda data, start, end: self.headers[-1][1].extend(data[start:end]),
                "on_part_data": lambda data, start, end: self.content.extend(data[start:end]),
                "on_part_end": self._end_part,
                "on_end": lambda: setattr(self, "is_closed", True),
            },
        )

    def _end_part(self) -> None:
        if len(self.parts) == self.max_parts:
            raise TooLarge(f"a form may have {self.max_parts} parts: send fewer files")
        headers = {bytes(name).lower(): bytes(value).strip() for name, value in self.headers}
        self.parts.append(_part(headers, bytes(self.content)))
        self.headers.clear()
        self.content.clear()


def _part(headers: dict[bytes, bytes], content: bytes) -> Part:
    disposition = headers.get(b"content-disposition", b"")
    _, names = with_options(disposition)
    name = names.get(b"name", b"").decode(errors="replace")
    filename = b"*" if _FILENAME.search(disposition) else names.get(b"filename")
    kind, options = with_options(headers.get(b"content-type", b""))
    if undo := _TRANSFER.get(headers.get(b"content-transfer-encoding", b"").lower()):
        try:
            content = undo(content)
        except binascii.Error:
            raise MalformedRequest(f"the part {name[:80]!r} is labelled base64, but is not") from None
    return Part(name, filename, kind, options.get(b"charset", b"").decode("latin-1"), content)
