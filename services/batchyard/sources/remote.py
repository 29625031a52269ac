"""Defines the two interfaces of a source that must be downloaded, and the errors that its modules share."""

import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from batchyard.errors import LoadError, describe
from batchyard.sources.listing import read_range

_SMALL_FILE_BYTES = 1_000_000
_SECRET_VARIABLES = re.compile(r"HF_TOKEN|(AWS|AZURE|GOOGLE)_\w*(KEY|KEY_ID|TOKEN|SECRET)")


class SourceUnavailable(LoadError):
    """A source cannot be reached, or has answered 429 or 5xx. This says nothing about its files."""

    last_known: str | None = None
    """What the source resolved to earlier, if its own client keeps a record of that."""


def error_for_status(status: int) -> type[LoadError]:
    """Return the class of error that an HTTP status stands for."""
    return SourceUnavailable if status in (408, 429) or status >= 500 else LoadError


class ListedSource(ABC):
    """A remote source that can list its files, and download any of them alone.

    An instance lives for one call of `SourceFetcher`, on one thread. Making one for a source that is already
    resolved needs no network. Its methods report failures as LoadError.
    """

    source: str
    """The resolved source, which includes a commit or digest and so always names the same files."""
    is_filtered = True
    """Whether each stage gets only the files that it can use."""
    is_listing_certain = True
    """This turns false if `sizes` could only describe the files that are on this machine."""

    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """Return the size of every file, by name."""

    @abstractmethod
    def download(self, names: Sequence[str], folder: Path) -> None:
        """Write the named files into `folder`."""

    def read_range(self, name: str, start: int, end: int) -> bytes | None:
        """Return a part of a file, or None if that would take a long download."""
        if self.sizes()[name] > _SMALL_FILE_BYTES:
            return None
        with tempfile.TemporaryDirectory() as scratch:
            self.download([name], Path(scratch))
            return read_range(Path(scratch, name), start, end)

    def external_cache(self) -> Path | None:
        """Return another program's folder that may hold some of the files. It is never written to."""
        return None


class ArchivedSource(ABC):
    """A remote source whose files are known only once it has been unpacked, so every stage gets them all."""

    source: str
    """The resolved source."""
    is_filtered = False

    @abstractmethod
    def unpack(self, folder: Path, reserve: Callable[[int], None]) -> None:
        """Write every file into `folder`. `reserve` makes room for a total of that many bytes."""


RemoteSource = ListedSource | ArchivedSource


def without_secrets(error: BaseException | str) -> str:
    """Describe a client's error without the tokens, passwords and signed URLs that it may quote."""
    text = re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]+|(?<=Bearer )[^'\"]+", "", str(error))
    for name in filter(_SECRET_VARIABLES.fullmatch, os.environ):
        for word in os.environ[name].split():
            text = text.replace(word, f"${name}")
    return describe(LoadError(text if isinstance(error, str) else f"{type(error).__name__}: {text}"))
