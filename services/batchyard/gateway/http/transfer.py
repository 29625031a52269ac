"""How slowly a caller may send a body or read an answer."""

MIN_RATE = 1024
"""In bytes a second."""
MAX_SPELLS = 20


class TransferDeadline:
    """Each spell of `seconds` must move its share at the least rate, and only so many spells are given."""

    def __init__(self, seconds: float, now: float, moved: int = 0) -> None:
        self._seconds, self._mark, self._end = seconds, moved, now + seconds * MAX_SPELLS
        self.due = now + seconds
        """When the caller is given up, unless it moves on."""

    def note(self, moved: int, now: float) -> None:
        """`moved` is the running total."""
        if moved - self._mark >= MIN_RATE * self._seconds:
            self._mark, self.due = moved, min(now + self._seconds, self._end)
