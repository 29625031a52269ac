"""Looks at the files that `batchyard serve` follows, and reads only those that may have changed."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from batchyard.local.yaml_loader import MAX_BYTES

COARSEST_CLOCK_SECONDS = 2
"""Two saves this close together can leave a file with the same times, on some file systems."""

_YAML = re.compile(r"[^.].*\.y.*ml")

FileContents = dict[str, bytes | str]
"""By path: each file's bytes, or why it could not be read."""


class FileScanner:
    # Paths are kept as text: with a thousand files, making `Path`s would cost more than the look itself.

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
                stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
                before, content = known.get(file, (None, b""))
                if stamp != before:
                    content = _read(file)
                contents[file] = content
            except FileNotFoundError:
                continue
            except OSError as error:
                contents[file] = f"cannot be read: {error.strerror}"
            else:
                if stat.st_ctime < settled:
                    self._known[file] = stamp, content
        return contents

    def _list(self) -> Iterator[str]:
        for path in self._paths:
            if not path.is_dir():
                yield str(path)
                continue
            with suppress(OSError), os.scandir(path) as entries:
                yield from sorted(entry.path for entry in entries if _YAML.fullmatch(entry.name))


def _read(file: str) -> bytes:
    """No more than it takes for the parser to see that the file is too large."""
    with Path(file).open("rb") as stream:
        return stream.read(MAX_BYTES + 1)
