"""Downloads `s3://` sources. A bucket has no commits, so a source is resolved to a digest of its listing."""

import hashlib
import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from batchyard.errors import LoadError
from batchyard.sources.remote import RemoteSource, without_secrets

log = logging.getLogger(__name__)

PART_BYTES = 16 * 2**20
_CONNECTIONS = 8
_ATTEMPTS = 3
_CLIENT_LIFETIME_SECONDS = 300
"""How long a client is reused. A new one looks for credentials, which takes seconds if there are none."""

_DIGEST_LENGTH = 20
"""The hex digits in our digest. No common hash has this length, so a user's path is not taken for one."""
_SOURCE = re.compile(rf"s3://([^/@]+)/?(.*?)(?:@([0-9a-f]{{{_DIGEST_LENGTH}}}))?", re.DOTALL)
_TRUNCATION_ERRORS = (
    exceptions.IncompleteReadError,
    exceptions.ResponseStreamingError,
    exceptions.ReadTimeoutError,
)
_WRONG_KEYS = "the credentials were refused: check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_ADVICE = {
    "NoSuchBucket": "there is no such bucket: check its name and AWS_ENDPOINT_URL",
    "InvalidAccessKeyId": _WRONG_KEYS,
    "SignatureDoesNotMatch": _WRONG_KEYS,
    "ExpiredToken": "the credentials have expired: renew AWS_SESSION_TOKEN",
    "AccessDenied": "access was denied: the credentials need s3:ListBucket and s3:GetObject",
}


class S3Object(NamedTuple):
    size: int
    etag: str


class S3Source(RemoteSource):
    """The objects under one prefix of a bucket.

    Large objects are downloaded in parts, on several threads. If the objects no longer match the source's
    digest, or change during the download, the download fails instead of mixing two versions.
    """

    def __init__(self, source: str) -> None:
        match = _SOURCE.fullmatch(source)
        if not match:
            raise LoadError(f"{source} names no bucket: write s3://BUCKET/PATH")
        self._bucket, path, self._digest = match.groups()
        # The slash keeps the prefix `model` from matching `model-2`.
        self._prefix = f"{path.rstrip('/')}/" if path else ""
        self.source = source
        if not self._digest:
            self.source = f"{source}@{_digest(self._objects)}"

    def sizes(self) -> Mapping[str, int]:
        return {name: each.size for name, each in self._objects.items()}

    def download(self, names: Sequence[str], folder: Path) -> None:
        parts = []
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
            starts = range(0, self._objects[name].size, PART_BYTES)
            parts += [partial(self._download_part, name, start, folder / name) for start in starts]
        if len(parts) > len(names):
            size = sum(self._objects[name].size for name in names)
            log.info("downloading %s (%d MB)", self.source, size / 1e6)
        with self._as_load_error():
            _run_in_parallel(parts)

    @cached_property
    def _objects(self) -> dict[str, S3Object]:
        with self._as_load_error():
            pages = _client().get_paginator("list_objects_v2")
            objects = without_folder_markers(
                {
                    each["Key"].removeprefix(self._prefix): S3Object(each["Size"], _etag(each))
                    for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix)
                    for each in page.get("Contents", ())
                }
            )
        if self._digest and self._digest != _digest(objects):
            raise self._changed_error()
        if not objects:
            raise LoadError(f"{self.source} holds no objects: PATH must name the folder of the model's files")
        return objects

    def _download_part(self, name: str, start: int, file: Path) -> None:
        for _ in range(_ATTEMPTS):
            with suppress(*_TRUNCATION_ERRORS):
                if self._copy_part(name, start, file):
                    return
        raise LoadError(f"{self.source}: the download of {name!r} was cut short {_ATTEMPTS} times")

    def _copy_part(self, name: str, start: int, file: Path) -> bool:
        """Download one part into its place in `file`, and return whether all of it arrived."""
        size, etag = self._objects[name]
        end = min(size, start + PART_BYTES)
        byte_range = {"Range": f"bytes={start}-{end - 1}"} if size > PART_BYTES else {}
        response = _client().get_object(Bucket=self._bucket, Key=self._prefix + name, **byte_range)
        with closing(response["Body"]) as body, file.open("r+b") as target:
            # We compare the ETag ourselves, because not every server obeys If-Match.
            if (etag and _etag(response) != etag) or response.get(
                "ContentLength", end - start
            ) != end - start:
                raise self._changed_error()
            target.seek(start)
            target.writelines(body.iter_chunks(2**20))
            return target.tell() == end

    def _changed_error(self) -> LoadError:
        return LoadError(
            f"the objects of {self.source} have changed since the model was declared:"
            " change spec.revision to serve them as they are now"
        )

    @contextmanager
    def _as_load_error(self) -> Iterator[None]:
        """Turn boto3's errors into LoadErrors that say what to do and quote no secret."""
        try:
            yield
        except LoadError:
            raise
        except exceptions.ClientError as error:
            # The server's own message is left out, because some quote the key or the signature.
            code = error.response.get("Error", {}).get("Code", "")
            if code in ("NoSuchKey", "InvalidRange"):
                raise self._changed_error() from None
            advice = _ADVICE.get(code, f"{error.operation_name} failed: check the AWS_* variables")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status in (400, 401, 403) and _is_unsigned():
                advice = "no credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            raise LoadError(f"{self.source} ({code}): {advice}") from None
        except exceptions.ConnectionError as error:
            raise LoadError(
                f"{self.source} cannot be reached: check AWS_ENDPOINT_URL. {without_secrets(error)}"
            ) from None
        except Exception as error:
            raise LoadError(f"{self.source} could not be fetched: {without_secrets(error)}") from None


def without_folder_markers(objects: Mapping[str, S3Object]) -> dict[str, S3Object]:
    """Return the objects, without those that consoles and file systems create to mark a folder."""
    folders = {str(parent) for name in objects for parent in PurePosixPath(name).parents}
    return {
        name: each
        for name, each in objects.items()
        if name and not name.endswith("/") and (each.size or name not in folders)
    }


def _digest(objects: Mapping[str, S3Object]) -> str:
    facts = [(name.encode(), each.size, each.etag) for name, each in sorted(objects.items())]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_DIGEST_LENGTH]


def _etag(described: Mapping[str, Any]) -> str:
    return str(described.get("ETag", "")).strip('"')


def _run_in_parallel(calls: Sequence[Callable[[], None]]) -> None:
    """Run the calls on a few threads, and raise the first error.

    The threads are daemons. Those of a ThreadPoolExecutor would keep a stopping process alive until the
    download had finished.
    """
    waiting, failures = deque(calls), list[Exception]()

    def work() -> None:
        while not failures:
            try:
                call = waiting.popleft()
            except IndexError:
                return
            try:
                call()
            except Exception as error:
                failures.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in calls[:_CONNECTIONS]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]


_client_lock = threading.Lock()


def _client() -> Any:
    """Return the shared client, which is replaced when it expires or an AWS_* variable changes."""
    variables = frozenset(each for each in os.environ.items() if each[0].startswith("AWS_"))
    with _client_lock:
        return _connect(variables, time.monotonic() // _CLIENT_LIFETIME_SECONDS)


@lru_cache(maxsize=1)
def _connect(variables: frozenset[tuple[str, str]], period: float) -> Any:
    """Create a client. `period` is only part of the cache's key, and makes the client expire."""
    # Of all the SDKs, only Python's ignores AWS_REGION.
    session = boto3.Session(region_name=dict(variables).get("AWS_REGION") or None)
    config = Config(
        # A public bucket needs no credentials.
        signature_version=None if session.get_credentials() else UNSIGNED,
        connect_timeout=5,
        read_timeout=30,
        retries={"mode": "standard"},
        max_pool_connections=4 * _CONNECTIONS,
    )
    return session.client("s3", config=config)


def _is_unsigned() -> bool:
    with suppress(Exception):  # Getting the credentials may be what failed.
        return _client().meta.config.signature_version is UNSIGNED
    return False
