"""Tests the ways in which a file may be encoded as base64 or as a `data:` URL."""

import base64
import json
from urllib.parse import quote

import pytest

from batchyard.errors import InvalidInput
from batchyard.tasks.media.base64_input import is_data_url, unwrap
from tests.checkpoints import encoded
from tests.tasks.pictures import CAT


def plain(data):
    return base64.b64encode(data).decode()


def in_lines(data):
    return base64.encodebytes(data).decode()


def url(data):
    return f"data:image/png;base64,{plain(data)}"


FORMS = {
    "bytes": lambda data: data,
    "base64": plain,
    "unpadded": lambda data: plain(data).rstrip("="),
    "overpadded": lambda data: plain(data) + "==",
    "url-safe": lambda data: base64.urlsafe_b64encode(data).decode(),
    "in lines": in_lines,
    "in Windows lines": lambda data: in_lines(data).replace("\n", "\r\n"),
    "in indented lines": lambda data: in_lines(data).replace("\n", "\n    "),
    "lines joined by a shell": lambda data: in_lines(data).replace("\n", " "),
    "among white space": lambda data: f" \n{plain(data)} \t\n",
    "quoted": lambda data: f'"{plain(data)}"\n',
    "as Python prints it": lambda data: str(base64.b64encode(data)),
    "as Python prints lines": lambda data: str(base64.encodebytes(data)),
    "as PHP writes JSON": lambda data: json.dumps(url(data)).replace("/", "\\/"),
    "pluses as spaces": lambda data: plain(data).replace("+", " "),
    "pluses as spaces, in lines": lambda data: in_lines(data).replace("+", " "),
    "percent-encoded base64": lambda data: quote(plain(data), safe=""),
    "encoded twice": lambda data: plain(base64.b64encode(data)),
    "data URL": url,
    "data URL with no type": lambda data: f"data:;base64,{plain(data)}",
    "data URL with the wrong type": lambda data: f"DATA:image/*;charset=utf-8; BASE64, {plain(data)}",
    "data URL without ;base64": lambda data: f"data:image/png,{plain(data)}",
    "data URL of escapes": lambda data: f"data:image/png,{quote(data)}",
    "data URL from an f-string": lambda data: f"data:image/png;base64,{base64.b64encode(data)}",
    "data URL with pluses as spaces": lambda data: url(data).replace("+", " "),
    "data URL, percent-encoded": lambda data: quote(url(data), safe=""),
    "two prefixes": lambda data: f"data:image/jpeg;base64,{url(data)}",
    "base64 as the body": base64.encodebytes,
    "data URL as the body": lambda data: url(data).encode("utf-8-sig"),
    "base64 as PowerShell saves it": lambda data: f"{plain(data)}\r\n".encode("utf-16"),
}
PNG = encoded(CAT)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_encoding_gives_the_same_file(form):
    ends_in_plus = PNG + bytes(-len(PNG) % 3) + b"\0\0\x3e"
    without_plus = b"GIF89a" + bytes(400)
    for data in (PNG, PNG + b"\0", PNG + b"\0\0", ends_in_plus, without_plus):
        assert unwrap(form(data))[1] == data


REFUSED = {
    "text": ("what is this?", "takes images, not text"),
    "text that is base64": ("cats", "takes images, not text"),
    "nothing": ("", "is empty"),
    "a URL": ("https://example.invalid/cat.jpg", "does not fetch URLs"),
    "a URL as the body": (b"https://example.invalid/cat.jpg\n", "does not fetch URLs"),
    "a path": (b"photos/cat.JPG", "a file's name, not its content"),
    "a bad data URL": ("data:image/png;base64,!!", "not valid base64: it has '!' after 0"),
    "an empty data URL": ("data:image/png;base64,", "holds no known image format"),
    "shortened for display": (plain(PNG)[:100] + "...", r"it has '\.' after 100 characters"),
    "a character short": (plain(PNG)[:101], "cut short"),
    "encoded in pieces": (plain(PNG[:100]) + plain(PNG[100:]), "padding in the middle"),
    "printed bytes": (str(PNG), "how Python prints bytes"),
    "decoded as UTF-8": (PNG.decode(errors="replace").encode(), "handled as text"),
    "decoded as Latin-1": (PNG.decode("latin-1"), "handled as text"),
}


@pytest.mark.parametrize(("sent", "message"), REFUSED.values(), ids=REFUSED)
def test_what_holds_no_file_is_told_why(sent, message):
    with pytest.raises(InvalidInput, match=message):
        unwrap(sent)


def test_a_data_url_is_known_through_space_and_quotes_and_prose_is_not_one():
    assert all(is_data_url(before + url(PNG)) for before in ("", "\n ", '"', "b'"))
    assert not any(map(is_data_url, ["data: the new oil, they say", plain(PNG), f"see {url(PNG)}"]))
