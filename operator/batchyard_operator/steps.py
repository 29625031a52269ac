"""Keeps a step of a reconcile that fails from stopping the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from batchyard.logs import Trouble


class Steps:
    """A failure is logged once, however many passes it lasts, and so is its end."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.last_ended = clock()
        """When a step last came to its end, good or bad."""
        self.failed: dict[str, Trouble] = {}
        """Those of this pass."""
        self._failed_before: dict[str, Trouble] = {}

    def begin_pass(self) -> None:
        self._failed_before, self.failed = self.failed, {}

    @contextmanager
    def step(self, what: str) -> Iterator[Trouble]:
        """Swallows the block's exception. Afterwards, what it yielded has the `error`."""
        trouble = self._failed_before.get(what) or Trouble(what)
        with trouble:
            yield trouble
        if trouble.error is not None:
            self.failed[what] = trouble
        self.last_ended = self._clock()
