"""The keys that are good for every model: those in the setting, and those in a file that may change."""

import asyncio
import json
import logging
import re
from pathlib import Path

from batchyard.errors import describe
from batchyard.registry.keys import digest, digests
from batchyard.settings import Settings

log = logging.getLogger(__name__)

LOOK_SECONDS = 1
REWRITE_SECONDS = 0.1

_COMMENT = re.compile(rb"(?:^|(?<=\s))#.*")
"""Its words would otherwise be keys, and easy ones to guess."""


class GlobalKeys:
    def __init__(self, settings: Settings) -> None:
        self._path = settings.api_keys_file
        self._fixed: set[str] = set()
        self._trouble: str | None = None
        self.keys: tuple[str, ...] | None = None
        """Their digests. None when neither setting is given, and empty when those given hold no key."""
        if settings.api_keys is not None:
            listed = settings.api_keys.get_secret_value().encode(errors="surrogateescape")
            self._fixed = set(map(digest, _split(listed)))
            self.keys = tuple(self._fixed)
        if self._path:
            self._adopt(*_read(self._path))

    async def run(self) -> None:
        """Reads by content, since a mounted Secret changes by a link and gives its files no event."""
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if self._path:
                keys, trouble = await asyncio.to_thread(_read, self._path)
                if trouble:  # it may have been caught in the middle of a rewrite
                    await asyncio.sleep(REWRITE_SECONDS)
                    keys, trouble = await asyncio.to_thread(_read, self._path)
                self._adopt(keys, trouble)

    def _adopt(self, keys: set[str], trouble: str | None) -> None:
        if trouble and trouble != self._trouble:
            # Without the path: someone may have put a key in its place.
            log.warning("BATCHYARD_API_KEYS_FILE lets no one in: %s", trouble)
        elif not trouble and (self._trouble or self._fixed | keys != set(self.keys or ())):
            log.info("keys in BATCHYARD_API_KEYS_FILE: %d", len(keys))
        self.keys, self._trouble = tuple(self._fixed | keys), trouble


def _read(path: Path) -> tuple[set[str], str | None]:
    """The digests in a file or in a folder's visible files, or why there are none."""
    try:
        if path.is_dir():  # a mounted Secret, each of whose values is one key whatever it holds
            files = (each for each in path.iterdir() if each.is_file() and not each.name.startswith("."))
            keys = set(digests(file.read_bytes() for file in files))
        else:
            keys = set(digests(keys_in(path.read_bytes()))) if path.is_file() else set()
    except OSError as error:
        return set(), error.strerror or describe(error)
    except UnicodeError:
        return set(), "it is not text"
    return keys, None if keys else "it is missing or empty"


def keys_in(content: bytes) -> list[bytes]:
    text = content.decode(json.detect_encoding(content)).encode()
    return _split(_COMMENT.sub(b"", text))


def _split(listed: bytes) -> list[bytes]:
    """Not at spaces, which would make a weak key of each word of a passphrase."""
    return [key.strip() for key in re.split(rb"[,\r\n]", listed) if key.strip()]
