"""Fixes sources to commits in the background, so that a slow hub holds up no other model."""

from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from batchyard import sources
from batchyard.errors import describe
from batchyard.resources.specs import ModelSpec
from batchyard_operator.objects import Pin, Resource

FIRST_DELAY = 5.0
LONGEST_DELAY = 300.0


@dataclass
class _Lookup:
    wanted: tuple[str, str]
    """The spec's source and revision."""
    pin: Pin
    running: Future[str] | None = None
    due: float = 0.0
    delay: float = FIRST_DELAY


class Pins:
    def __init__(self, threads: Executor, resolve: Callable[[str], str] = sources.pin) -> None:
        self._threads = threads
        self._resolve = resolve
        self._lookups: dict[str, _Lookup] = {}

    def get(self, resource: Resource, spec: ModelSpec, now: float) -> Pin:
        """What is known so far. It never waits, and a failure stands until a later try succeeds."""
        if not spec.source.startswith("hf://"):
            return Pin(spec.source)
        wanted = (spec.source, spec.revision)
        stored = resource.status.get("resolved", {})
        if (stored.get("source"), stored.get("revision")) == wanted and stored.get("pinned"):
            self._lookups.pop(resource.uid, None)
            return Pin(stored["pinned"])
        lookup = self._lookups.get(resource.uid)
        if lookup is None or lookup.wanted != wanted:
            lookup = self._lookups[resource.uid] = _Lookup(wanted, Pin(), due=now)
        self._advance(lookup, spec.source, now)
        return lookup.pin

    def keep(self, uids: Collection[str]) -> None:
        """Forgets every other resource."""
        self._lookups = {uid: lookup for uid, lookup in self._lookups.items() if uid in uids}

    def _advance(self, lookup: _Lookup, source: str, now: float) -> None:
        if not lookup.running and not lookup.pin.source and now >= lookup.due:
            lookup.running = self._threads.submit(self._resolve, source)
        if not lookup.running or not lookup.running.done():
            return
        finished, lookup.running = lookup.running, None
        if error := finished.exception():
            lookup.pin = Pin(error=describe(error))
            lookup.due, lookup.delay = now + lookup.delay, min(2 * lookup.delay, LONGEST_DELAY)
        else:
            lookup.pin = Pin(finished.result())
