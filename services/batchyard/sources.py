"""Turns a `source` into a folder of files."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from batchyard.errors import LoadError, describe

log = logging.getLogger(__name__)

_TORCH_WEIGHTS = {".safetensors", ".bin"}
_WEIGHTS = _TORCH_WEIGHTS | {".pt", ".pth", ".ckpt", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".gguf"}
_OTHER_RUNTIMES = {"onnx", "openvino", "coreml"}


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
    safe = {path.parent for path in paths if path.suffix == ".safetensors"}

    def is_needed(path: PurePosixPath) -> bool:
        is_variant = path.stem.count(".") > 0  # such as model.fp16.safetensors
        return weights and not is_variant and path.suffix == (".safetensors" if path.parent in safe else ".bin")

    return [str(path) for path in paths if path.suffix not in _WEIGHTS or is_needed(path)]


def _download(source: str, weights: bool, custom: bool) -> Path:
    import huggingface_hub as hub

    repo, commit = _repo_and_ref(source)
    with _hub_errors(source):
        sizes = _list_files(repo, commit)
        names = wanted(list(sizes), weights=weights, custom=custom)
        if not names:
            raise LoadError(f"{source} holds no files that can be used")
        for name in names:
            if isinstance(hub.try_to_load_from_cache(repo, name, revision=commit), str):
                continue
            if sizes[name] > 10e6:
                log.info("downloading %s of %s (%d MB)", name, repo, sizes[name] / 1e6)
            hub.hf_hub_download(repo, name, revision=commit, tqdm_class=_progress(sizes[name] > 10e6))
        file = Path(hub.hf_hub_download(repo, names[0], revision=commit, local_files_only=True))
    return file.parents[names[0].count("/")]


def _list_files(repo: str, commit: str | None) -> dict[str, int]:
    """Sizes by name. The hub is asked once for each commit, so that a later start needs no network."""
    import huggingface_hub as hub

    try:
        files = hub.get_cached_repo_tree(repo, revision=commit)
    except hub.errors.CachedRepoTreeNotFoundError:
        hub.snapshot_download(repo, revision=commit, allow_patterns=[], tqdm_class=_progress(False))
        files = hub.get_cached_repo_tree(repo, revision=commit)
    return {file.path: file.size for file in files}


def _progress(shown: bool) -> type:
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            # None draws the bar on a terminal, and keeps it out of a log.
            super().__init__(*arguments, **{**options, "disable": None if shown else True})  # type: ignore[no-untyped-call]

    return Bar


def _repo_and_ref(source: str) -> tuple[str, str | None]:
    repo, _, ref = source.removeprefix("hf://").partition("@")
    return repo, ref or None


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
