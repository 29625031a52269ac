"""Reads the journal of the model in `custom/digests.py`, to learn which process is running how many items."""

from collections import Counter
from typing import IO


class Journal:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._rest = file, b""
        self._running: dict[int, int] = {}
        self._started = Counter[str]()

    def running(self) -> dict[int, int]:
        """Return the running items of every process that ever loaded a model. A dead one keeps its last
        count.
        """
        *lines, self._rest = (self._rest + self._file.read()).split(b"\n")
        for line in lines:
            what, pid, items = line.decode().split()
            self._running[int(pid)] = int(items)
            self._started[what] += int(items)
        return self._running

    def items_started(self, stage: str) -> int:
        """Return how many items a stage has started. An item counts again each time that it is rerun."""
        self.running()
        return self._started[stage]
