"""The bytes that a gateway holds for its callers: bodies, requests under way, and unsent answers."""

from collections import Counter

from batchyard.errors import Overloaded

ITEM_BYTES = 1024
"""What the gateway keeps for an item, besides its input."""
VALUE_BYTES = 64
"""What a value in `parameters` takes once it is parsed."""
GREED = 3
"""A model may hold this many times what it leaves free: alone three quarters, and of two 43% each."""


class MemoryBudget:
    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._by_model: Counter[str] = Counter()

    def admits(self, model: str, held: int, wanted: int) -> bool:
        """Whether a request that holds `held` bytes may hold `wanted`."""
        if held == self.total:  # so whatever is within the other limits can be served at some time
            return True
        free = self.limit - (self.total - held + wanted)
        siblings = self._by_model[model] - held
        return free >= 0 and (not siblings or siblings + wanted <= GREED * free)

    def add(self, model: str, nbytes: int) -> None:
        self.total += nbytes
        self._by_model[model] += nbytes
        if not self._by_model[model]:
            del self._by_model[model]


class MemoryReservation:
    """One request's part of the budget.

    Only bytes that have come are held, so to declare a large body takes nothing from others.
    """

    def __init__(self, budget: MemoryBudget, model: str) -> None:
        self._budget, self._model, self._held = budget, model, 0

    def expect(self, nbytes: int) -> None:
        if nbytes > self._held and not self._budget.admits(self._model, self._held, nbytes):
            raise Overloaded("the gateway holds as many bytes as it can for this model: try again shortly")

    def move_to(self, model: str) -> None:
        """For a request whose body had to be read to know its model."""
        held = self._held
        self.set(0)
        self._model = model
        self.set(held)

    def grow_by(self, nbytes: int) -> None:
        self.grow_to(self._held + nbytes)

    def grow_to(self, nbytes: int) -> None:
        self.expect(nbytes)
        self.set(nbytes)

    def set(self, nbytes: int) -> None:
        """Never refuses: an answer that has been computed is sent, and later requests make way for it."""
        if nbytes != self._held:
            self._budget.add(self._model, nbytes - self._held)
            self._held = nbytes
