"""Decides whether a lost item is replayed, or is failed as a poison item.

A poison item is an input that crashes or hangs the process that runs it. An item that is blamed for a death
is *quarantined*: it is replayed with nothing beside it, so that the next death shows whether it is the cause.
"""

from dataclasses import dataclass

from batchyard.errors import ModelError
from batchyard.messages import Blame, Failure

POISON_DEATHS = 3
"""The deaths that a poison item must have been blamed for.

Any item may be running when a process is killed from outside, and a slow item may well be unlucky twice.
"""
POISON_DEATHS_AS_CULPRIT = 2
"""In how many of those deaths the item must have been the only thing running."""
MAX_DEATHS = 10
"""An item fails after this many deaths, even if it was never seen to be the cause.

A process may die outside any call of the model, while it sends the item on.
"""


_HUNG, _CRASHED = "this input hung the model", "this input ended its process"


def is_poison(failure: Failure) -> bool:
    """Return whether a failure is one with which `AttemptHistory` has ended an item."""
    return _HUNG in failure.message or _CRASHED in failure.message


def blame_for_each(blame: Blame, items: int) -> Blame:
    """Return the blame of each item of a lost attempt. Which item of a block was the cause is not known."""
    return Blame.SUSPECT if items > 1 and blame is not Blame.NONE else blame


@dataclass
class AttemptHistory:
    """Counts the reports of one item's loss. The item's gateway keeps it."""

    losses: int = 0
    deaths: int = 0
    deaths_as_culprit: int = 0

    def record(self, why: str, blame: Blame, *, is_late: bool = False) -> Failure | None:
        """Record a lost attempt. Return the failure that ends the item, or None if it is to be replayed.

        A late report gives the blame for a loss that has already been recorded without any.
        """
        self.losses += not is_late
        self.deaths += blame is not Blame.NONE
        self.deaths_as_culprit += blame is Blame.CRASHED
        if blame is Blame.HUNG:
            return Failure.of(ModelError(f"{_HUNG}: {why}"))
        is_culprit = (
            blame is Blame.CRASHED
            and self.deaths >= POISON_DEATHS
            and self.deaths_as_culprit >= POISON_DEATHS_AS_CULPRIT
        )
        if is_culprit or self.deaths >= MAX_DEATHS:
            return Failure.of(ModelError(f"{_CRASHED} {self.deaths} times: {why}"))
        return None

    @property
    def is_quarantined(self) -> bool:
        return self.deaths > 0

    @property
    def avoids_shm(self) -> bool:
        """Whether the item's tensors must go through Redis, since shared memory may be what loses them."""
        return self.losses > 1
