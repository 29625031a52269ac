"""Defines the interface of a source that must be downloaded, and implements it for ConfigMaps."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from batchyard.errors import LoadError, describe

ReadFiles = Callable[[str], Mapping[str, bytes]]
"""A function that returns the files of a resolved `configmap://` source, which travel through Redis."""

_SECRET_VARIABLES = ("HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class RemoteSource(ABC):
    """A source whose files are not on this machine.

    An instance lives for one call of `SourceFetcher`, on one thread. Its methods report failures as
    LoadError.
    """

    source: str
    """The resolved source, which includes a commit or digest and so always names the same files."""

    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """Return the size of every file, by name."""

    @abstractmethod
    def download(self, names: Sequence[str], folder: Path) -> None:
        """Write the named files into `folder`."""

    def external_cache(self) -> Path | None:
        """Return another program's folder that may hold some of the files. It is never written to."""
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
    """Describe a client's error without the tokens, passwords and signed URLs that it may quote."""
    text = re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]+|(?<=Bearer )[^'\"]+", "", str(error))
    for name in _SECRET_VARIABLES:
        for word in os.environ.get(name, "").split():
            text = text.replace(word, f"${name}")
    return describe(LoadError(f"{type(error).__name__}: {text}"))
