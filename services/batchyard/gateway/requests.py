"""Whose a request is and how urgent: what its headers say, and the deadline that follows."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from batchyard.errors import DeadlineExceeded, MalformedRequest
from batchyard.messages import Priority
from batchyard.registry.keys import digest


@dataclass(frozen=True)
class RequestOptions:
    priority: Priority = Priority.NORMAL
    timeout: float = math.inf
    """It can only shorten the model's."""
    key: str | None = field(default=None, repr=False)
    """The digest of the caller's key."""

    @classmethod
    def read(cls, headers: Iterable[tuple[bytes, bytes]]) -> Self:
        priority, timeout, key = Priority.NORMAL, math.inf, None
        for name, value in headers:
            if name == b"batchyard-priority":
                priority = _priority(value.decode("latin-1"))
            elif name == b"batchyard-timeout":
                timeout = _seconds(value.decode("latin-1"))
            elif name == b"authorization":
                key = _bearer(value)
            elif name.startswith(b"batchyard-"):  # lest its sender think that it had an effect
                raise MalformedRequest(f"the header {name[:80].decode('latin-1')} is not supported")
        return cls(priority, timeout, key)

    @classmethod
    def key_of(cls, headers: Iterable[tuple[bytes, bytes]]) -> Self:
        """For a route that only looks. A client may send the same headers with everything."""
        return cls.read(header for header in headers if header[0] == b"authorization")


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._at = seconds, time.monotonic() + seconds

    def left(self) -> float:
        return max(self._at - time.monotonic(), 0)

    def passed(self, why: str) -> DeadlineExceeded:
        return DeadlineExceeded(f"{why} after {self.seconds:g} s")

    def missed(self, why: str | None) -> DeadlineExceeded:
        return DeadlineExceeded(f"no answer in {self.seconds:g} s" + (f": {why}" if why else ""))


def _bearer(value: bytes) -> str | None:
    """Any other scheme is meant for a proxy."""
    words = value.split(None, 1)
    return digest(words[1]) if len(words) == 2 and words[0].lower() == b"bearer" else None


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
