"""Decodes what a caller sent into a text."""

import re

from batchyard.errors import InvalidInput
from batchyard.tasks.base.parameters import kind_of
from batchyard.tasks.media.file_formats import as_text, format_of

_LOOKS_LIKE_JSON = re.compile(r"""\s*(?:'?\{|'?\[\s*["'{\]]|inputs=)""")
_FORM = re.compile(r"[\w%.\[\]-]+=[^\s&]*(?:&[\w%.\[\]-]+=[^\s&]*)*")
_HOW = 'send {"inputs": "…"}'


def read_text(sent: object) -> str:
    """Return a string as it is, or decode a raw body or an upload. Raises InvalidInput."""
    if isinstance(sent, str):
        return sent
    if not isinstance(sent, bytes):
        raise InvalidInput(f"this model takes text, not {kind_of(sent)}: {_HOW}")
    name, text = format_of(sent), as_text(sent)
    if text is None or name in ("PDF", "PostScript"):
        raise InvalidInput(f"this model takes text, not a file ({name or 'not UTF-8 or UTF-16'}): {_HOW}")
    if _LOOKS_LIKE_JSON.match(text, 0, 1024) or _FORM.fullmatch(text, 0, 1024):
        raise InvalidInput(f"the body looks like JSON or a form, not like the text itself: {_HOW}")
    return text
