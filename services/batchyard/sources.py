"""Turns a `source` into a folder of files."""

import json
import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from batchyard.errors import LoadError, describe

log = logging.getLogger(__name__)

_TORCH_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt"}
_WEIGHTS = _TORCH_WEIGHTS | {".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".gguf", ".tflite"}
_OTHER_RUNTIMES = {"onnx", "openvino", "coreml"}
_LARGE_BYTES = 10_000_000


def pin(source: str) -> str:
    """Fixes an `hf://` source to the commit that it names now, so that every stage gets the same files."""
    if not source.startswith("hf://"):
        return source
    import huggingface_hub as hub

    repo, ref = _repo_and_ref(source)
    with _hub_errors(source):
        return f"hf://{repo}@{hub.resolve_revision(repo, revision=ref).resolved}"


def fetch(source: str, claims: Path | None, *, weights: bool, custom: bool) -> Path:
    """The folder of a pinned source. A download takes only the files that `wanted` names."""
    scheme, _, location = source.partition("://")
    if scheme == "hf":
        return _download(source, weights, custom)
    if scheme == "pvc" and claims is None:
        raise LoadError(f"{source} is not mounted: set BATCHYARD_CLAIMS_DIR to the folder of claims")
    folder = claims / location if scheme == "pvc" and claims else Path(location)
    if not folder.is_dir():
        raise LoadError(f"{source} {'is not a folder' if folder.exists() else 'does not exist'}")
    return folder


def wanted(files: Sequence[str], *, weights: bool, custom: bool) -> list[str]:
    """Processors get no weights, built-in models one copy of them, and a custom model every file."""
    if weights and custom:
        return list(files)
    paths = [PurePosixPath(file) for file in files]
    paths = [path for path in paths if custom or path.parts[0] not in _OTHER_RUNTIMES]
    safe = {path.parent for path in paths if path.suffix == ".safetensors" and not _is_variant(path)}

    def is_needed(path: PurePosixPath) -> bool:
        suffix = ".safetensors" if path.parent in safe else ".bin"
        return weights and path.suffix == suffix and not _is_variant(path)

    return [str(path) for path in paths if path.suffix not in _WEIGHTS or is_needed(path)]


def _is_variant(path: PurePosixPath) -> bool:
    return "." in path.stem  # such as model.fp16.safetensors


def _download(source: str, weights: bool, custom: bool) -> Path:
    import huggingface_hub as hub

    repo, commit = _repo_and_ref(pin(source))
    home = Path(hub.constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    snapshot = home / "snapshots" / commit
    with _hub_errors(source):
        sizes = _list_files(repo, commit, home / "listings" / f"{commit}.json", snapshot)
        names = wanted(list(sizes), weights=weights, custom=custom)
        if not names:
            raise LoadError(f"{source} holds no files that can be used")
        for name in names:
            if (snapshot / name).exists():
                continue
            if large := sizes[name] > _LARGE_BYTES:
                log.info("downloading %s of %s (%d MB)", name, repo, sizes[name] / 1e6)
            hub.hf_hub_download(repo, name, revision=commit, tqdm_class=_progress(large))
    return snapshot


def _list_files(repo: str, commit: str, listing: Path, snapshot: Path) -> dict[str, int]:
    """Sizes by name. The hub is asked once for each commit, so that a later start needs no network."""
    with suppress(OSError, ValueError):
        return dict(json.loads(listing.read_bytes()))
    try:
        sizes = _ask_for_files(repo, commit)
    except Exception as error:
        # Another program may have filled the cache, as is done for a machine with no network.
        present = [file for file in snapshot.rglob("*") if file.is_file()]
        if not present:
            raise
        log.warning("cannot list the files of %s, so using those on disk: %s", repo, describe(error))
        return {file.relative_to(snapshot).as_posix(): 0 for file in present}
    with suppress(OSError):  # a read-only cache still serves
        listing.parent.mkdir(parents=True, exist_ok=True)
        draft = listing.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(sizes))
        draft.replace(listing)
    return sizes


def _ask_for_files(repo: str, commit: str) -> dict[str, int]:
    import huggingface_hub as hub

    try:
        tree = list(hub.list_repo_tree(repo, revision=commit, recursive=True))
    except hub.errors.HfHubHTTPError as error:
        # Some mirrors list only the default branch, which will do while it stands at this commit.
        if error.response.status_code != 404 or hub.resolve_revision(repo).resolved != commit:
            raise
        tree = list(hub.list_repo_tree(repo, recursive=True))
    return {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}


def _progress(shown: bool) -> type:
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            # None draws the bar on a terminal, and keeps it out of a log.
            super().__init__(*arguments, **{**options, "disable": None if shown else True})  # type: ignore[no-untyped-call]

    return Bar


def _repo_and_ref(source: str) -> tuple[str, str]:
    repo, _, ref = source.removeprefix("hf://").partition("@")
    return repo, ref or "main"


@contextmanager
def _hub_errors(source: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except LoadError:
        raise
    except errors.RevisionNotFoundError:
        raise LoadError(f"{source}: the repository has no such branch, tag or commit") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        advice = ": check the name, and set HF_TOKEN if it is private" if status in (401, 403, 404) else ""
        raise LoadError(f"{source} was not found or was refused (HTTP {status}){advice}") from None
    except Exception as error:
        raise LoadError(f"{source} could not be fetched: {describe(error)}") from None
