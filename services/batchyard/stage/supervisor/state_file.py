"""A page of memory on which a stage process writes what it is doing. It outlasts any kind of death.

It is a file in the temporary folder, where possible: when a whole container is killed for memory, the
supervisor goes too, and the next one reads there what happened.
"""

import contextlib
import fcntl
import itertools
import mmap
import os
import struct
import tempfile
import zlib
from pathlib import Path

import msgspec

from batchyard.policy.watchdog import ProcessActivity

SIZE = 128 * 1024
_HEADER = struct.Struct("<II")
"""The length and the checksum of the notes, which may be read while they are being written."""
_notes = msgspec.msgpack.Decoder(ProcessActivity)


class CrashStateFile:
    def __init__(self, name: str) -> None:
        """Takes the first of that name that no live process has."""
        self.path: Path | None = None
        self._memory = mmap.mmap(-1, SIZE)
        with contextlib.suppress(OSError):  # there is no folder to write in, or no room there
            for number in itertools.count():
                if self._take(Path(tempfile.gettempdir()) / f"batchyard-{os.getuid()}-{name}-{number}.slate"):
                    break

    def write(self, notes: ProcessActivity) -> None:
        body = msgspec.msgpack.encode(notes)
        self._memory[: _HEADER.size + len(body)] = _HEADER.pack(len(body), zlib.crc32(body)) + body

    def read(self) -> ProcessActivity | None:
        length, checksum = _HEADER.unpack_from(self._memory)
        body = self._memory[_HEADER.size : _HEADER.size + length]
        with contextlib.suppress(msgspec.DecodeError):
            return _notes.decode(body) if zlib.crc32(body) == checksum else None
        return None

    def remove(self) -> None:
        path, self.path = self.path, None
        if path:
            path.unlink(missing_ok=True)

    def _take(self, path: Path) -> bool:
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it goes with this process, and no child has it
        except (BlockingIOError, PermissionError):
            os.close(file)
            return False
        found = os.fstat(file)
        # Written out, since a page that a full disk cannot give is a bus error.
        lacking = bytes(max(SIZE - found.st_size, 0))
        if found.st_uid != os.getuid() or os.pwrite(file, lacking, found.st_size) < len(lacking):
            raise OSError(f"{path} cannot be used")
        self.path, self._memory = path, mmap.mmap(file, SIZE)
        return True
