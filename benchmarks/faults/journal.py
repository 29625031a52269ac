"""Follows what the model in `custom/digests.py` writes down: which process is running how many items."""

from collections import Counter
from typing import IO


class Journal:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._rest = file, b""
        self._running: dict[int, int] = {}
        self._begun = Counter[str]()

    def running(self) -> dict[int, int]:
        """By process id, for every process that has ever loaded a model. A dead one's last word stands."""
        *lines, self._rest = (self._rest + self._file.read()).split(b"\n")
        for line in lines:
            what, pid, items = line.decode().split()
            self._running[int(pid)] = int(items)
            self._begun[what] += int(items)
        return self._running

    def begun(self, stage: str) -> int:
        """An item counts each time that it is run."""
        self.running()
        return self._begun[stage]
