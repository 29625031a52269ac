"""Limits how many long-lived calls are open, so that one caller cannot take the places of all."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from batchyard.errors import Overloaded
from batchyard.gateway.requests import Caller


def share_of_one_key(limit: int) -> int:
    """Return how much of a limit one key may use. Callers without a key count as one."""
    return limit - limit // 4


class OpenCallLimiter:
    """Counts the open calls of one method, in all and by key. `noun` names them in the error."""

    def __init__(self, limit: int, noun: str) -> None:
        self._limit, self._noun = limit, noun
        self._by_key: Counter[str | None] = Counter()

    @contextmanager
    def holding(self, caller: Caller) -> Iterator[None]:
        """Count one call until the block ends, or raise `Overloaded`."""
        key, own_limit = caller.key_digest, share_of_one_key(self._limit)
        if self._by_key[key] >= own_limit or self._by_key.total() >= self._limit:
            raise Overloaded(
                f"the gateway takes {self._limit} {self._noun} at a time, and {own_limit} from one key"
            )
        self._by_key[key] += 1
        try:
            yield
        finally:
            self._by_key -= Counter([key])
