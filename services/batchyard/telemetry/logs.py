"""Logging for every program: one line for each record, as text or as JSON, with the current request's id."""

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
"""The id of the current request. Every record carries it, even one from a model's own code."""

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Matches characters that end a line, control a terminal or reverse text, and undecodable bytes."""

_QUOTES_INPUT = "quotes_input"
QUOTES_INPUT = {_QUOTES_INPUT: True}
"""Pass this as a record's `extra` if its exception may quote a caller's input.

The exception's message is then left out of the log, unless the level is `debug`.
"""
_REVISION = "revision"


def of_revision(name: str) -> dict[str, object]:
    """Return the `extra` of a record that is about one revision of a model."""
    return {_REVISION: name}


class _Formatter(logging.Formatter):
    def __init__(self, role: str, *, shows_inputs: bool) -> None:
        super().__init__()
        self._role, self._shows_inputs = role, shows_inputs

    def _traceback(self, record: logging.LogRecord) -> list[str]:
        """Return the lines of a record's traceback. An exception's message is always one of them, unsplit."""
        error = record.exc_info[1] if record.exc_info else None
        if error is None:
            return []
        is_private = getattr(record, _QUOTES_INPUT, False) and not self._shows_inputs
        lines = []
        for entry in _redacted_traceback(error) if is_private else traceback.format_exception(error):
            is_frame = entry.lstrip(" |").startswith('File "')
            lines += entry.rstrip("\n").split("\n") if is_frame else [entry.strip("\n")]
        return lines


class _TextFormatter(_Formatter):
    """Formats a record as one line, with its traceback indented below it.

    Control characters are escaped, because a message may quote a caller, who must not be able to forge a
    line.
    """

    def format(self, record: logging.LogRecord) -> str:
        request = f" [{id}]" if (id := request_id.get()) else ""
        revision = f" revision {name}" if (name := getattr(record, _REVISION, "")) else ""
        head = f"{self.formatTime(record, '%H:%M:%S')} {self._role}{request}{revision}: {record.getMessage()}"
        return "\n  ".join(map(_escaped, [head, *self._traceback(record)]))


class _JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "revision": getattr(record, _REVISION, ""),
            "traceback": "\n".join(self._traceback(record)),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def _redacted_traceback(error: BaseException) -> list[str]:
    """Return a traceback with the frames and types of an error and its causes, but without their messages."""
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
    """Send Batchyard's records from `level` up, and libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        (_JsonFormatter if format == "json" else _TextFormatter)(role, shows_inputs=level == "debug")
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(format == "json")
    for package in ("batchyard", "batchyard_operator"):
        logging.getLogger(package).setLevel(level.upper())


class SuppressAndLogOnce:
    """A context manager for each pass of a loop that must keep running.

    It suppresses any `Exception`. A failure is logged when it first appears or changes, and again when it
    ends, so a long outage takes two lines. Each loop needs its own instance.
    """

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self.error: str | None = None
        """The description of the last pass's failure, or None if that pass succeeded."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if error and not isinstance(error, Exception):
            return False
        before, self.error = self.error, describe(error) if error else None
        if error and self.error != before:
            log.warning("%s: %s", self._activity, self.error, exc_info=not isinstance(error, BatchyardError))
        elif before and not error:
            log.info("%s works again", self._activity)
        return True
