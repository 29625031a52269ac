"""Turns what a caller sent into a text."""

import re

from batchyard.errors import InvalidInput
from batchyard.tasks.base.parameters import kind_of
from batchyard.tasks.media.file_formats import as_text, format_of

_MEANT_AS_A_CALL = re.compile(r"""\s*(?:'?\{|'?\[\s*["'{\]]|inputs=)""")
_FORM = re.compile(r"[\w%.\[\]-]+=[^\s&]*(?:&[\w%.\[\]-]+=[^\s&]*)*")
_HOW = 'send {"inputs": "…"}'


def read_text(sent: object) -> str:
    """A string, or the text in a raw body or an upload."""
    if isinstance(sent, str):
        return sent
    if not isinstance(sent, bytes):
        raise InvalidInput(f"this model takes text, not {kind_of(sent)}: {_HOW}")
    name, text = format_of(sent), as_text(sent)
    if text is None or name in ("PDF", "PostScript"):
        raise InvalidInput(f"this model takes text, not a file ({name or 'not UTF-8 or UTF-16'}): {_HOW}")
    if _MEANT_AS_A_CALL.match(text, 0, 1024) or _FORM.fullmatch(text, 0, 1024):
        raise InvalidInput(f"the body looks like JSON or a form, not like the text itself: {_HOW}")
    return text
