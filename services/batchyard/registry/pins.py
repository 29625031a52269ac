"""Fixes sources to commits in the background, so that a slow hub holds up no other model."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass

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
    pin: Pin = Pin()
    running: threading.Thread | None = None
    due: float = 0.0
    delay: float = FIRST_DELAY


class Pins:
    def __init__(self, resolve: Callable[[str], str] = sources.pin) -> None:
        self._resolve = resolve
        self._lookups: dict[str, _Lookup] = {}

    def get(self, key: str, spec: ModelSpec, now: float) -> Pin:
        """What is known so far. It never waits, and a failure stands until a later try succeeds."""
        if not spec.source.startswith("hf://"):
            return Pin(spec.source)
        lookup = self._lookups.get(key)
        if lookup is None or lookup.wanted != (spec.source, spec.revision):
            lookup = self._lookups[key] = _Lookup((spec.source, spec.revision), due=now)
        if lookup.running and not lookup.running.is_alive():
            lookup.running = None
            lookup.due, lookup.delay = now + lookup.delay, min(2 * lookup.delay, LONGEST_DELAY)
        if not lookup.running and not lookup.pin.source and now >= lookup.due:
            # A daemon, so that a hub that never answers cannot hold up an exit.
            lookup.running = threading.Thread(target=self._look_up, args=[lookup], name="pin", daemon=True)
            lookup.running.start()
        return lookup.pin

    def keep(self, keys: Collection[str]) -> None:
        """Forgets every other model."""
        self._lookups = {key: lookup for key, lookup in self._lookups.items() if key in keys}

    def _look_up(self, lookup: _Lookup) -> None:
        try:
            lookup.pin = Pin(self._resolve(lookup.wanted[0]))
        except Exception as error:
            lookup.pin = Pin(error=describe(error))
