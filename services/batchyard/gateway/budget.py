"""Limits the memory that the gateway holds for callers: bodies, in-flight requests and unsent answers."""

from collections import Counter

from batchyard.errors import Overloaded

ITEM_BYTES = 1024
"""An estimate of what the gateway keeps for one item, besides its input."""
VALUE_BYTES = 64
"""An estimate of the overhead of one Python object, such as a parsed value of `parameters`."""
MAX_HELD_PER_FREE_BYTE = 3
"""One model may use at most 75% of the budget, and less when others are busy: two get 43% each."""


class MemoryBudget:
    """Counts the bytes that requests hold, by model, so that a flood of one model leaves room for others."""

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._by_model: Counter[str] = Counter()

    def admits(self, model: str, held: int, wanted: int) -> bool:
        """Return whether a request that holds `held` bytes may grow to `wanted` bytes."""
        if held == self.total:
            # A lone request always fits, so that anything within the other limits can be served eventually.
            return True
        free = self.limit - (self.total - held + wanted)
        same_model = self._by_model[model] - held
        return free >= 0 and (not same_model or same_model + wanted <= MAX_HELD_PER_FREE_BYTE * free)

    def add(self, model: str, nbytes: int) -> None:
        self.total += nbytes
        self._by_model[model] += nbytes
        if not self._by_model[model]:
            del self._by_model[model]


class MemoryReservation:
    """One request's part of the budget.

    Only bytes that have arrived are reserved, so a caller that declares a large body takes nothing from
    others. The methods that check or grow the reservation raise `Overloaded` when there is no room.
    """

    def __init__(self, budget: MemoryBudget, model: str = "") -> None:
        self._budget, self._model, self._held = budget, model, 0

    def check_room(self, nbytes: int) -> None:
        """Raise if the reservation could not grow to `nbytes` now. Nothing is reserved."""
        if nbytes > self._held and not self._budget.admits(self._model, self._held, nbytes):
            raise Overloaded("the gateway holds as many bytes as it can for this model: try again shortly")

    def assign_to(self, model: str) -> None:
        """Count the reservation against `model`. Some protocols name the model only in the body."""
        if model != self._model:
            held = self._held
            self.release()
            self._model = model
            self.resize(held)

    def grow_by(self, nbytes: int) -> None:
        self.grow_to(self._held + nbytes)

    def grow_to(self, nbytes: int) -> None:
        self.check_room(nbytes)
        self.resize(nbytes)

    def resize(self, nbytes: int) -> None:
        """Set the size without a check. A computed answer is always sent, and later requests make room."""
        if nbytes != self._held:
            self._budget.add(self._model, nbytes - self._held)
            self._held = nbytes

    def release(self) -> None:
        self.resize(0)
