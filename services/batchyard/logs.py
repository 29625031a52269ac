"""How every program logs."""

import logging
import re
import traceback
from typing import Any

from batchyard.errors import BatchyardError, describe

log = logging.getLogger(__name__)

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""What ends a line, steers a terminal or reverses the direction of text."""


class Escaping(logging.Formatter):
    """A message or an exception may quote a caller, who must not be able to write a line of its own.

    So a record is one line, and its traceback is indented below it.
    """

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _escaped(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        lines = []
        for entry in traceback.format_exception(*ei):
            is_frame = entry.lstrip(" |").startswith('File "')
            lines += entry.rstrip("\n").split("\n") if is_frame else [entry.strip("\n")]
        return "\n".join(f"  {_escaped(line)}" for line in lines)


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def configure(role: str, level: str) -> None:
    """Sends our own records from `level` up, and libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(Escaping(f"%(asctime)s {role}: %(message)s", datefmt="%H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    for package in ("batchyard", "batchyard_operator"):
        logging.getLogger(package).setLevel(level.upper())


class Trouble:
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
