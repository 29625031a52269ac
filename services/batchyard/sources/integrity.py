"""Finds the files of a downloaded entry that have been deleted or truncated.

The names and sizes of an entry's files are recorded beside it. Contents are verified only as they are
downloaded, because hashing the weights at each load would take longer than loading them.
"""

from collections.abc import Mapping
from pathlib import Path

from batchyard.sources.local_files import has_size
from batchyard.sources.records import read_record, save_record
from batchyard.sources.store import SIZES_SUFFIX


def recorded_sizes(entry: Path) -> Mapping[str, int] | None:
    """Return the sizes that an entry's files should have, or None if there is no record of them."""
    return read_record(entry.with_suffix(SIZES_SUFFIX), dict[str, int])


def record_sizes(entry: Path, sizes: Mapping[str, int]) -> None:
    save_record(entry.with_suffix(SIZES_SUFFIX), dict(sizes))


def damaged_files(folder: Path, sizes: Mapping[str, int]) -> list[str]:
    """Return the names of the files that are missing from a folder, or have the wrong size."""
    return [name for name, size in sizes.items() if not has_size(folder / name, size)]
