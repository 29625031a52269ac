"""Fixes sources to commits in the background, so that a slow hub holds up no other model."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from batchyard import sources
from batchyard.errors import describe
from batchyard.resources.specs import ModelSpec

FIRST_DELAY = 5.0
LONGEST_DELAY = 300.0


@dataclass(frozen=True)
class Pin:
    """A source fixed to one commit, or why it could not be. It has neither while the hub is being asked."""

    source: str | None = None
    error: str | None = None


@dataclass
class _Lookup:
    wanted: tuple[str, str]
    """The spec's source and revision."""
    due: float
    delay: float = FIRST_DELAY
    pin: Pin = Pin()
    running: bool = False


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="pin", daemon=True).start()  # a silent hub must not hold up an exit


class Pins:
    def __init__(
        self,
        resolve: Callable[[str], str] = sources.pin,
        start: Callable[[Callable[[], None]], None] = _in_background,
    ) -> None:
        self._resolve, self._start = resolve, start
        self._lookups: dict[str, _Lookup] = {}

    def get(self, key: str, spec: ModelSpec, now: float) -> Pin:
        """What is known so far. It never waits, and a failure stands until a later try succeeds."""
        if not spec.source.startswith("hf://"):
            return Pin(spec.source)
        lookup = self._lookups.get(key)
        if lookup is None or lookup.wanted != (spec.source, spec.revision):
            lookup = self._lookups[key] = _Lookup((spec.source, spec.revision), due=now)
        if not lookup.running and not lookup.pin.source and now >= lookup.due:
            lookup.running = True
            lookup.due, lookup.delay = now + lookup.delay, min(2 * lookup.delay, LONGEST_DELAY)
            self._start(partial(self._look_up, lookup))
        return lookup.pin

    def keep(self, keys: Collection[str]) -> None:
        """Forgets every other model."""
        self._lookups = {key: lookup for key, lookup in self._lookups.items() if key in keys}

    def _look_up(self, lookup: _Lookup) -> None:
        try:
            lookup.pin = Pin(self._resolve(lookup.wanted[0]))
        except Exception as error:
            lookup.pin = Pin(error=describe(error))
        lookup.running = False
