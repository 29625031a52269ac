"""How urgent a request is: its `Batchyard-*` headers, and the deadline that follows."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from batchyard.errors import DeadlineExceeded, MalformedRequest
from batchyard.messages import Priority


@dataclass(frozen=True)
class Terms:
    priority: Priority = Priority.NORMAL
    timeout: float = math.inf
    """It can only shorten the model's."""
    key: str | None = field(default=None, repr=False)
    """The digest of the caller's key."""

    @classmethod
    def read(cls, headers: Iterable[tuple[bytes, bytes]]) -> Self:
        priority, timeout = Priority.NORMAL, math.inf
        for name, value in headers:
            if name == b"batchyard-priority":
                priority = _priority(value.decode("latin-1"))
            elif name == b"batchyard-timeout":
                timeout = _seconds(value.decode("latin-1"))
            elif name.startswith(b"batchyard-"):  # lest its sender think that it had an effect
                raise MalformedRequest(f"the header {name[:80].decode('latin-1')} is not supported")
        return cls(priority, timeout)


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._at = seconds, time.monotonic() + seconds

    def left(self) -> float:
        return max(self._at - time.monotonic(), 0)

    def missed(self, why: str | None) -> DeadlineExceeded:
        return DeadlineExceeded(f"no answer in {self._seconds:g} s" + (f": {why}" if why else ""))


def _priority(text: str) -> Priority:
    try:
        return Priority[text.strip().upper()]
    except KeyError:
        raise MalformedRequest(f"Batchyard-Priority must be high, normal or low, not {text[:40]!r}") from None


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise MalformedRequest(f"Batchyard-Timeout must be a number of seconds above zero, not {text[:40]!r}")
    return seconds
