"""Resolves an `oci://` source to the digest of its manifest, and downloads its layers."""

import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from batchyard.errors import LoadError
from batchyard.sources.file_filter import name_under
from batchyard.sources.oci.archives import LayerUnpacker
from batchyard.sources.oci.client import RegistryClient
from batchyard.sources.oci.manifests import OciManifest
from batchyard.sources.records import save_bytes
from batchyard.sources.remote import ArchivedSource, ListedSource, RemoteSource

log = logging.getLogger(__name__)

_SOURCE = re.compile(r"oci://([^/]+)/([^:@]+)(:[^@/]+)?(?:@(sha256:[0-9a-f]{64}))?(/.*)?", re.DOTALL)
_LARGE_LAYER_BYTES = 10_000_000


def open_artifact(source: str, manifests_dir: Path) -> RemoteSource:
    """Resolve a source. Manifests are saved in `manifests_dir`, so that a later start needs no network."""
    match = _SOURCE.fullmatch(source)
    if not match or not (match[3] or match[4]):
        raise LoadError(f"{source} names no version: write oci://REGISTRY/NAME:TAG or NAME@DIGEST")
    registry, repository, tag, digest, path = match.groups(default="")
    client = RegistryClient(source, registry, repository)
    body = _get_by_digest(source, client, digest, manifests_dir) if digest else client.manifest(tag[1:])
    manifest = _parse(source, body)
    if not digest:
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        save_bytes(_manifest_file(manifests_dir, digest), body)
    while manifest.manifests:  # No index can contain itself, as it would need its own digest.
        chosen = manifest.chosen_manifest().digest
        manifest = _parse(source, _get_by_digest(source, client, chosen, manifests_dir))
    resolved = f"oci://{registry}/{repository}{tag}@{digest}{path}"
    if any(map(manifest.is_archive, manifest.layers)):
        roots = [path.strip("/")] if path else manifest.likely_roots()
        return OciArchives(resolved, client, manifest, roots)
    return OciFiles(resolved, client, manifest, path.strip("/"))


class OciFiles(ListedSource):
    """An artifact in which each layer is one file."""

    def __init__(self, source: str, client: RegistryClient, manifest: OciManifest, root: str) -> None:
        self.source, self._client = source, client
        named = ((name_under(root, layer.name), layer) for layer in manifest.layers if layer.name)
        self._layers = {name: layer for name, layer in named if name is not None}

    def sizes(self) -> Mapping[str, int]:
        return {name: layer.size for name, layer in self._layers.items()}

    def download(self, names: Sequence[str], folder: Path) -> None:
        for name in names:
            _log_if_large(self.source, self._layers[name].size)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with self._client.blob(self._layers[name]) as content, (folder / name).open("wb") as file:
                shutil.copyfileobj(content, file)


class OciArchives(ArchivedSource):
    """An image, or an artifact with tar layers. The model is the first of `roots` that holds any file."""

    def __init__(self, source: str, client: RegistryClient, manifest: OciManifest, roots: list[str]) -> None:
        self.source, self._client, self._manifest, self._roots = source, client, manifest, roots

    def unpack(self, folder: Path, reserve: Callable[[int], None]) -> None:
        for root in self._roots:
            unpacker = LayerUnpacker(self.source, root, folder, reserve)
            for layer in self._manifest.layers:
                _log_if_large(self.source, layer.size)
                if self._manifest.is_archive(layer):
                    with self._client.blob(layer) as content:
                        unpacker.add_archive(content, layer.media_type)
                elif layer.name and name_under(root, layer.name) is not None:
                    with self._client.blob(layer) as content:
                        unpacker.add_file(layer.name, layer.size, content)
            if unpacker.files:
                return
        raise LoadError(f"{self.source} holds no files")


def _get_by_digest(source: str, client: RegistryClient, digest: str, manifests_dir: Path) -> bytes:
    algorithm, _, expected = digest.partition(":")
    file = _manifest_file(manifests_dir, digest)
    with suppress(OSError):
        if hashlib.new(algorithm, body := file.read_bytes()).hexdigest() == expected:
            return body
    if hashlib.new(algorithm, body := client.manifest(digest)).hexdigest() != expected:
        raise LoadError(f"{source}: the manifest {digest} does not match its digest")
    save_bytes(file, body)
    return body


def _manifest_file(manifests_dir: Path, digest: str) -> Path:
    return manifests_dir / f"{digest.replace(':', '-')}.json"


def _parse(source: str, body: bytes) -> OciManifest:
    try:
        return msgspec.json.decode(body, type=OciManifest)
    except ValueError as error:
        raise LoadError(f"{source} has no valid manifest: {error}") from None


def _log_if_large(source: str, size: int) -> None:
    if size > _LARGE_LAYER_BYTES:
        log.info("downloading a layer of %s (%d MB)", source, size / 1e6)
