"""Makes the requests of a `gs://` or `az://` source with obstore."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError, PermissionDeniedError
from obstore.store import AzureStore, GCSStore

from batchyard.errors import LoadError
from batchyard.sources.buckets.obstore_client import StoreFailure
from batchyard.sources.buckets.source import BucketSource, ObjectPart, StoredObject, folders_of
from batchyard.sources.remote import SourceUnavailable, without_secrets
from batchyard.sources.threads import run_in_parallel

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult, ObjectMeta


class _RangesUnsupported(LoadError):
    """The server has answered a range with status 200, and obstore refuses that."""


class ObstoreSource(BucketSource):
    """A bucket, or an Azure container, with the credentials that this process's variables give."""

    endpoint_variable: str
    """The variable to check when the store cannot be reached."""

    @abstractmethod
    def _connect(self) -> GCSStore | AzureStore:
        """Return a client, without contacting the store."""

    @abstractmethod
    def _advice(self, failure: StoreFailure) -> str:
        """Say what to do about a request that the server has refused."""

    @cached_property
    def _store(self) -> GCSStore | AzureStore:
        return self._connect()

    def read_range(self, name: str, start: int, end: int) -> bytes | None:
        with suppress(_RangesUnsupported):
            return super().read_range(name, start, end)
        return None

    def _list_folder(self) -> dict[str, StoredObject]:
        with self._as_load_error():
            listed = map(_stored, self._store.list(self._path or None).collect())
        # The key `a/` is listed as `a`. If there is a file `a` too, this order lets the file win.
        objects = {
            each.key.removeprefix(self._prefix): each
            for each in sorted(listed, key=lambda each: each.size)
            if each.key and each.key.startswith(self._prefix)
        }
        return self._without_folder_markers(objects)

    def _without_folder_markers(self, objects: dict[str, StoredObject]) -> dict[str, StoredObject]:
        """Leave out the objects that consoles and file systems create to mark a folder.

        obstore drops the slash that ends a marker's key. So an empty folder's marker is told from an empty
        file by asking for the key without it.
        """
        folders = folders_of(objects)
        markers = {name for name in folders & objects.keys() if not objects[name].size}

        def check(name: str) -> None:
            try:
                self._store.head(objects[name].key)
            except FileNotFoundError:
                markers.add(name)

        suspects = [name for name, each in objects.items() if (name in folders) == bool(each.size)]
        with self._as_load_error():
            run_in_parallel([partial(check, name) for name in suspects])
        return {name: each for name, each in objects.items() if name not in markers}

    def _head(self, key: str) -> StoredObject | None:
        with self._as_load_error(), suppress(FileNotFoundError, PermissionDeniedError):
            return _stored(self._store.head(key))
        return None

    def _get(self, key: str, byte_range: tuple[int, int] | None) -> ObjectPart | None:
        options: GetOptions = {"range": byte_range} if byte_range else {}
        with self._as_load_error():
            try:
                response = self._store.get(key, options=options)
            except (BaseError, FileNotFoundError) as error:
                if (failure := StoreFailure.of(error)).status in (404, 416):
                    return None
                raise _RangesUnsupported() if "non-partial response" in failure.summary else error from None
        start, end = response.range
        return ObjectPart(_stored(response.meta).etag, end - start, _chunks(response))

    def _download_in_parts(self, files: Mapping[Path, StoredObject], part_bytes: int) -> None:
        try:
            super()._download_in_parts(files, part_bytes)
        except _RangesUnsupported:
            super()._download_in_parts(files, max(each.size for each in files.values()))

    @contextmanager
    def _as_load_error(self) -> Iterator[None]:
        """Turn obstore's errors into LoadErrors that say what to do and quote no secret."""
        try:
            yield
        except (LoadError, KeyboardInterrupt, SystemExit):
            raise
        except (BaseError, FileNotFoundError) as error:
            raise self._explain(StoreFailure.of(error)) from None
        except BaseException as error:  # obstore panics at an endpoint that is no URL.
            raise LoadError(f"{self.source} could not be fetched: {without_secrets(error)}") from None

    def _explain(self, failure: StoreFailure) -> LoadError:
        if failure.status:
            return self._status_error(failure.status, failure.code, self._advice(failure))
        cause = without_secrets(failure.summary)
        if failure.is_about_token:
            return SourceUnavailable(f"{self.source}: {self._advice(failure)}. {cause}")
        if failure.is_network_fault:
            return SourceUnavailable(
                f"{self.source} cannot be reached: check {self.endpoint_variable}. {cause}"
            )
        if "invalid path" in failure.summary:
            return LoadError(f"{self.source} holds a key that cannot be a file's name: rename it. {cause}")
        return LoadError(f"{self.source} could not be fetched: {cause}")


def _chunks(response: "GetResult") -> Iterator[bytes]:
    with suppress(BaseError, FileNotFoundError):  # obstore has already tried to resume the response.
        yield from response.stream(2**20)


def _stored(meta: "ObjectMeta") -> StoredObject:
    return StoredObject(meta["path"], meta["size"], (meta["e_tag"] or "").strip('"'))
