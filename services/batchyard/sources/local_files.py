"""Lists, measures and copies files on this machine."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def files_in(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def folder_size(folder: Path) -> int:
    size = 0
    for file in files_in(folder):
        with suppress(OSError):  # A draft's files may vanish while we count them.
            size += file.lstat().st_size
    return size


def link_or_copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file.resolve(), copy)
    except OSError:  # Linking fails across file systems, and on those without hard links.
        shutil.copyfile(file, copy)


def measure_sizes(folder: Path) -> dict[str, int]:
    files = (file for file in files_in(folder) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def has_size(file: Path, size: int) -> bool:
    return file.is_file() and file.stat().st_size == size
