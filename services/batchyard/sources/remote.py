"""What the sources that are downloaded have in common."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from batchyard.errors import LoadError, describe

ReadFiles = Callable[[str], Mapping[str, bytes]]
"""Gives the files of a pinned `configmap://` source, which come through Redis."""

_SECRETS = ("HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class RemoteSource:
    """One source, for the length of one check or fetch. Its methods raise LoadError."""

    source: str
    """Pinned: it always names the same files."""

    def sizes(self) -> Mapping[str, int]:
        """Every file's size, by its name."""
        raise NotImplementedError

    def download(self, names: Sequence[str], folder: Path) -> None:
        raise NotImplementedError

    def copy_elsewhere(self) -> Path | None:
        """A folder of another program's that may hold some of the files. It is only ever read."""
        return None


class ConfigMapSource(RemoteSource):
    def __init__(self, source: str, read_files: ReadFiles) -> None:
        self.source = source
        self._read_files = read_files

    def sizes(self) -> Mapping[str, int]:
        return {name: len(data) for name, data in self._files.items()}

    def download(self, names: Sequence[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self._files[name])

    @cached_property
    def _files(self) -> Mapping[str, bytes]:
        return self._read_files(self.source)


def without_secrets(error: BaseException) -> str:
    """A client's error can quote a header, or a URL with a password or a signature in it."""
    text = re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]+|(?<=Bearer )[^'\"]+", "", str(error))
    for name in _SECRETS:
        for word in os.environ.get(name, "").split():
            text = text.replace(word, f"${name}")
    return describe(LoadError(f"{type(error).__name__}: {text}"))
