"""Polls the files that `batchyard serve` watches, and rereads only those that may have changed."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from batchyard.local.yaml_loader import MAX_BYTES

COARSEST_CLOCK_SECONDS = 2
"""On some file systems two saves this close together get the same timestamps, so a newer file is reread."""

_YAML = re.compile(r"[^.].*\.y.*ml")

FileContents = dict[str, bytes | str]
"""Maps each path to the file's bytes, or to a string that says why it could not be read."""


class FileScanner:
    """Reads the given files, and the YAML files directly inside the given folders.

    Paths are kept as strings. With a thousand files, making `Path` objects would cost more than the poll.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._known: dict[str, tuple[object, bytes]] = {}

    def read(self) -> FileContents:
        contents: FileContents = {}
        known, self._known = self._known, {}
        settled = time.time() - COARSEST_CLOCK_SECONDS
        for file in self._list():
            try:
                stat = os.stat(file)  # noqa: PTH116
                signature = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
                before, content = known.get(file, (None, b""))
                if signature != before:
                    content = _read(file)
                contents[file] = content
            except FileNotFoundError:
                continue
            except OSError as error:
                contents[file] = f"cannot be read: {error.strerror}"
            else:
                if stat.st_ctime < settled:
                    self._known[file] = signature, content
        return contents

    def _list(self) -> Iterator[str]:
        for path in self._paths:
            if not path.is_dir():
                yield str(path)
                continue
            with suppress(OSError), os.scandir(path) as entries:
                yield from sorted(entry.path for entry in entries if _YAML.fullmatch(entry.name))


def _read(file: str) -> bytes:
    """Read at most one byte over the limit, which is enough for the parser to refuse the file."""
    with Path(file).open("rb") as stream:
        return stream.read(MAX_BYTES + 1)
