"""How every program logs: a line a record, as text or as JSON, with the id of the request in hand."""

import json
import logging
import re
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from batchyard.errors import BatchyardError, describe

log = logging.getLogger(__name__)

request_id: ContextVar[str] = ContextVar("request_id", default="")
"""Whatever is logged while it is set carries it, by a model's own code too."""

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What ends a line, steers a terminal or reverses the direction of text, and bytes that were no text."""

_QUOTES_INPUT = "quotes_input"
QUOTES_INPUT = {_QUOTES_INPUT: True}
"""The `extra` of a record whose exception was raised over a caller's input, and so may quote it."""


class _Formatter(logging.Formatter):
    def __init__(self, role: str, *, shows_inputs: bool) -> None:
        super().__init__()
        self._role, self._shows_inputs = role, shows_inputs

    def _traceback(self, record: logging.LogRecord) -> list[str]:
        """Its lines. An exception's text is one of them, whatever it holds."""
        error = record.exc_info[1] if record.exc_info else None
        if error is None:
            return []
        is_private = getattr(record, _QUOTES_INPUT, False) and not self._shows_inputs
        lines = []
        for entry in _without_texts(error) if is_private else traceback.format_exception(error):
            is_frame = entry.lstrip(" |").startswith('File "')
            lines += entry.rstrip("\n").split("\n") if is_frame else [entry.strip("\n")]
        return lines


class _Text(_Formatter):
    """A message or an exception may quote a caller, who must not be able to write a line of its own.

    So a record is one line, and its traceback is indented below it.
    """

    def format(self, record: logging.LogRecord) -> str:
        request = f" [{id}]" if (id := request_id.get()) else ""
        head = f"{self.formatTime(record, '%H:%M:%S')} {self._role}{request}: {record.getMessage()}"
        return "\n  ".join(map(_escaped, [head, *self._traceback(record)]))


class _Json(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "traceback": "\n".join(self._traceback(record)),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def _without_texts(error: BaseException) -> list[str]:
    """Where it and its causes were raised, and their types."""
    entries, seen, each = list[str](), set[int](), error
    while id(each) not in seen:
        seen.add(id(each))
        frames = traceback.format_tb(each.__traceback__)
        entries[:0] = ["Traceback (most recent call last):", *frames, type(each).__name__]
        each = each.__cause__ or (None if each.__suppress_context__ else each.__context__) or error
    return [
        *entries,
        "Its text may quote an input: the caller got it, and BATCHYARD_LOG_LEVEL=debug shows it.",
    ]


def _escaped(text: str) -> str:
    return CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


def configure(role: str, level: str, format: str = "text") -> None:
    """Sends our own records from `level` up, and libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter((_Json if format == "json" else _Text)(role, shows_inputs=level == "debug"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(format == "json")
    for package in ("batchyard", "batchyard_operator"):
        logging.getLogger(package).setLevel(level.upper())


class SuppressAndLogOnce:
    """Wraps each pass of a loop that must go on. A failure is logged once, and so is its end."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.error: str | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if error and not isinstance(error, Exception):
            return False
        before, self.error = self.error, describe(error) if error else None
        if error and self.error != before:
            log.warning("%s: %s", self._what, self.error, exc_info=not isinstance(error, BatchyardError))
        elif before and not error:
            log.info("%s works again", self._what)
        return True
