"""The mapped file in which a stage process tells its supervisor what it is doing."""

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

from batchyard.policy.process_activity import ProcessActivity

SIZE = 128 * 1024
_HEADER = struct.Struct("<II")
"""The length and the checksum of the record. The checksum shows when a read has overlapped with a write."""
_decoder = msgspec.msgpack.Decoder(ProcessActivity)


class CrashStateFile:
    """A memory-mapped file that holds one `ProcessActivity`, and survives any death of its writer.

    A write is a copy into memory, with no system call. The file is in the temporary folder, so that when a
    whole container is killed for memory, the next supervisor can read what happened. If that folder cannot
    be used, anonymous shared memory takes the file's place, and lasts as long as the supervisor.

    The supervisor writes the first record before it forks, and only reads while the child lives. In the
    child, the lock of `ActivityRecorder` guards every write.
    """

    def __init__(self, name: str) -> None:
        """Open the first numbered file of this name that no live supervisor has locked."""
        self.path: Path | None = None
        self._memory = mmap.mmap(-1, SIZE)
        with contextlib.suppress(OSError):  # The folder is missing, read-only or full.
            for number in itertools.count():
                if self._open(Path(tempfile.gettempdir()) / f"batchyard-{os.getuid()}-{name}-{number}.slate"):
                    break

    def write(self, activity: ProcessActivity) -> None:
        body = msgspec.msgpack.encode(activity)
        self._memory[: _HEADER.size + len(body)] = _HEADER.pack(len(body), zlib.crc32(body)) + body

    def read(self) -> ProcessActivity | None:
        """Return the record, or None if there is none or it is being written."""
        length, checksum = _HEADER.unpack_from(self._memory)
        body = self._memory[_HEADER.size : _HEADER.size + length]
        with contextlib.suppress(msgspec.DecodeError):
            return _decoder.decode(body) if zlib.crc32(body) == checksum else None
        return None

    def remove(self) -> None:
        """Delete the file, so that no later supervisor reads it. The mapping remains usable."""
        path, self.path = self.path, None
        if path:
            path.unlink(missing_ok=True)

    def _open(self, path: Path) -> bool:
        """Lock and map the file. Return False if another process has locked it."""
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            # This kind of lock ends with the process, and no child inherits it.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(file)
            return False
        stat = os.fstat(file)
        # The zeros are really written, because a mapped page that a full disk cannot back raises SIGBUS.
        padding = bytes(max(SIZE - stat.st_size, 0))
        if stat.st_uid != os.getuid() or os.pwrite(file, padding, stat.st_size) < len(padding):
            raise OSError(f"{path} cannot be used")
        self.path, self._memory = path, mmap.mmap(file, SIZE)
        return True
