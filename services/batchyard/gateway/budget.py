"""Limits the memory that the gateway holds for callers: bodies, in-flight requests and unsent answers."""

from collections import Counter
from collections.abc import Callable, Hashable

from batchyard.errors import Overloaded, TooLarge
from batchyard.messages import Priority

ITEM_BYTES = 1024
"""An estimate of what the gateway keeps for one item, besides its input."""
VALUE_BYTES = 64
"""An estimate of the overhead of one Python object, such as a parsed value of `parameters`."""
SMALL_ANSWER_BYTES = 2**16
"""An answer of up to this size fits in a socket's buffer, so it never waits for its caller."""
MAX_HELD_PER_FREE_BYTE = 3
"""One model's requests may use at most 75% of the budget, and less when others are busy: two get 43% each.

Requests with another key or priority count half, so that one caller's flood leaves room for the others.
The same share applies to the answers that one model has for one key.
"""
MAX_ANSWERS_PER_FREE_BYTE = 7
"""The answers that one model has for all of its keys may use at most 87.5% of the budget."""
OVERDRAFT = 1 / 8
"""How far past its limit the budget may go, so that large answers never get a small neighbour refused."""
FEW_ANSWERS = 1 / 32
"""Answers that take no more than this part of the budget are too few to count as a share."""
LARGE_RELEASE_BYTES = 2**20


Sender = tuple[str, Priority]
"""The name of a request's key, and its priority."""


class MemoryBudget:
    """Counts the bytes of requests and of answers, so that one model or caller leaves room for the others.

    The two have separate shares. A flood of bodies therefore leaves room for the answers to those bodies,
    and a caller that is slow to read large answers leaves room for other callers' requests.
    """

    def __init__(self, limit: int, on_large_release: Callable[[int], None] = lambda nbytes: None) -> None:
        self.limit, self.total = int(limit), 0  # A setting's `ByteSize` could not be encoded.
        self.answer_bytes = 0
        """The part of `total` that is answers."""
        self._on_large_release = on_large_release
        self.shed: Callable[[], bool] = lambda: False
        """Frees the memory of work that no caller waits for, before a refusal. Returns whether any was."""
        self._requests: Counter[Hashable] = Counter()
        """The bytes of requests, both by model and by model and sender."""
        self._answers: Counter[Hashable] = Counter()
        """The bytes of answers, both by model and by model and key name."""

    def admits(self, model: str, sender: Sender, held: int, wanted: int) -> bool:
        """Return whether a request that holds `held` bytes may grow to `wanted` bytes."""
        if held == self.total:
            # A lone request always fits, so that anything within the other limits can be served eventually.
            return True
        free = self.limit - (self.total - held + wanted) + min(self.answer_bytes, OVERDRAFT * self.limit)
        same_model = (self._requests[model] + self._requests[model, sender]) / 2 - held
        return free >= 0 and (not same_model or same_model + wanted <= MAX_HELD_PER_FREE_BYTE * free)

    def admits_answers(self, model: str, key_name: str, held: int, wanted: int) -> bool:
        """Return whether the answers of a request may grow from `held` to `wanted` bytes."""
        free, few = self.limit - (self.total - held + wanted), FEW_ANSWERS * self.limit
        same_model, same_key = self._answers[model] - held, self._answers[model, key_name] - held
        if wanted <= SMALL_ANSWER_BYTES or same_model + wanted <= few:
            return free + OVERDRAFT * self.limit >= 0
        return (
            free >= 0
            and (same_model <= few or same_model + wanted <= MAX_ANSWERS_PER_FREE_BYTE * free)
            and (same_key <= few or same_key + wanted <= MAX_HELD_PER_FREE_BYTE * free)
        )

    def add(self, model: str, sender: Sender, nbytes: int) -> None:
        _count(self._requests, model, nbytes)
        _count(self._requests, (model, sender), nbytes)
        self._add_to_total(nbytes)

    def add_answers(self, model: str, key_name: str, nbytes: int) -> None:
        _count(self._answers, model, nbytes)
        _count(self._answers, (model, key_name), nbytes)
        self.answer_bytes += nbytes
        self._add_to_total(nbytes)

    def _add_to_total(self, nbytes: int) -> None:
        self.total += nbytes
        if nbytes <= -LARGE_RELEASE_BYTES:
            self._on_large_release(-nbytes)


def _count(counter: Counter[Hashable], key: Hashable, nbytes: int) -> None:
    if total := counter.pop(key, 0) + nbytes:
        counter[key] = total


class MemoryReservation:
    """One request's part of the budget: the request itself, and its answers.

    Only bytes that have arrived are reserved, so a caller that declares a large body takes nothing from
    others. The methods that check or grow the reservation raise `Overloaded` when there is no room.
    """

    def __init__(self, budget: MemoryBudget, model: str = "") -> None:
        self._budget, self._model, self._sender = budget, model, ("", Priority.NORMAL)
        self._held = self._answers = 0

    @property
    def _key_name(self) -> str:
        return self._sender[0]

    @property
    def max_answer_bytes(self) -> int:
        """The limit on all the answers of one request, which is the whole budget."""
        return self._budget.limit

    def check_room(self, nbytes: int) -> None:
        """Raise if the request could not grow to `nbytes` now. Nothing is reserved."""
        while nbytes > self._held and not self._budget.admits(self._model, self._sender, self._held, nbytes):
            if not self._budget.shed():
                raise Overloaded(
                    "the gateway holds as many bytes as it can for this model: try again shortly"
                )

    def assign_to(self, model: str, key_name: str = "", priority: Priority = Priority.NORMAL) -> None:
        """Count the reservation against `model`, before any answer. Some protocols name it in the body."""
        assert not self._answers
        if (model, (key_name, priority)) != (self._model, self._sender):
            held = self._held
            self.resize(0)
            self._model, self._sender = model, (key_name, priority)
            self.resize(held)

    def grow_to(self, nbytes: int) -> None:
        self.check_room(nbytes)
        self.resize(nbytes)

    def resize(self, nbytes: int) -> None:
        """Set the size of the request without a check."""
        if nbytes != self._held:
            self._budget.add(self._model, self._sender, nbytes - self._held)
            self._held = nbytes

    def reserve_answers(self, nbytes: int) -> None:
        """Count `nbytes` more of answers. Raise `TooLarge` if even an idle gateway has no room."""
        wanted = self._answers + nbytes
        if wanted > self.max_answer_bytes:
            raise TooLarge(
                f"the answers to one request may take {self.max_answer_bytes} bytes in the gateway: "
                "send fewer inputs, or raise BATCHYARD_MAX_QUEUED_BYTES"
            )
        while nbytes and not self._has_room_for_answers(wanted):
            if not self._budget.shed():
                raise Overloaded(
                    "the gateway holds as many bytes of unsent answers as it can for this model: "
                    "read the earlier answers, and try again shortly"
                )
        self.resize_answers(wanted)

    def _has_room_for_answers(self, wanted: int) -> bool:
        budget, held = self._budget, self._answers
        # Light traffic beside a request must not turn `TooLarge`, which is final, into advice to try again.
        is_lone = budget.total - self._held - held <= FEW_ANSWERS * budget.limit
        return is_lone or budget.admits_answers(self._model, self._key_name, held, wanted)

    def release_answers(self, nbytes: int) -> None:
        """Count `nbytes` less of answers. This does nothing once the whole reservation has been released."""
        self.resize_answers(max(self._answers - nbytes, 0))

    def resize_answers(self, nbytes: int) -> None:
        """Set the size of the answers without a check."""
        if nbytes != self._answers:
            self._budget.add_answers(self._model, self._key_name, nbytes - self._answers)
            self._answers = nbytes

    def release(self) -> None:
        self.resize(0)
        self.resize_answers(0)
