"""Decides what to delete so that a download fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from batchyard.errors import DownloadsFull, LoadError
from batchyard.resources.quantities import format_bytes


@dataclass(frozen=True)
class StoreEntry:
    folder: Path
    size: int
    """With what is yet to come, if it is being written."""
    used_at: float
    held: bool


def choose_evictions(
    entries: Sequence[StoreEntry], what: str, size: int, limit: int | None, room: int
) -> list[StoreEntry]:
    """The least recently used entries that must go for `size` more bytes. Raises LoadError if none will do.

    `room` is the disk's free space with all the entries gone. With no limit they are kept to half of it, but
    what is in use may fill it.
    """
    held = sum(entry.size for entry in entries if entry.held)
    most = room if limit is None else min(limit, room)
    if held + size > most:
        beside = f", and models in use hold {format_bytes(held)} of that" if held else ""
        if limit is not None and limit <= room:
            remedy = "raise the pool's downloads.maxSize, or BATCHYARD_MAX_DOWNLOADS"
            lack = f"downloads are limited to {format_bytes(limit)}{beside}: {remedy}"
        else:
            lack = f"the disk has {format_bytes(room)} for downloads{beside}: give it more room"
        error = DownloadsFull if size <= most else LoadError
        raise error(f"{what} needs {format_bytes(size)}, but {lack}")
    excess = sum(entry.size for entry in entries) + size - (room // 2 if limit is None else most)
    victims = []
    for entry in sorted(entries, key=lambda entry: entry.used_at):
        if not entry.held and (excess > 0 or not entry.size):
            victims.append(entry)
            excess -= entry.size
    return victims
