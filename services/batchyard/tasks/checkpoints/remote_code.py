"""Whether transformers may run the Python code that comes with a checkpoint."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from batchyard.engines.libraries import using_transformers
from batchyard.errors import LoadError
from batchyard.tasks.checkpoints.config import as_load_error, read_config
from batchyard.tasks.checkpoints.timm_import import enable_timm_in_transformers

_NAMING_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


@contextmanager
def pretrained_options(part: str, folder: Path, trusted: bool) -> Iterator[dict[str, Any]]:
    """Surrounds a call of that name, and gives its options."""
    if trusted:
        refuse_external_code(folder)
    with using_transformers(), as_load_error(part):
        enable_timm_in_transformers()
        if trusted:
            _copy_code_to_a_private_folder()
        try:
            yield {"trust_remote_code": trusted, "local_files_only": True}
        except ValueError as error:
            if trusted or "trust_remote_code" not in str(error):
                raise
            raise untrusted_code_error(part) from None


def untrusted_code_error(part: str) -> LoadError:
    return LoadError(
        f"the checkpoint needs its own code for its {part}: read it, and set spec.trustRemoteCode"
    )


def refuse_external_code(folder: Path) -> None:
    """Another repository is neither declared nor pinned, so its code could change under a revision."""
    for name in _NAMING_CODE:
        for reference in _strings(read_config(folder / name, required=False).get("auto_map")):
            if "--" in reference:
                raise LoadError(
                    f"the checkpoint's {name} takes code from {reference.partition('--')[0][:200]}, and only"
                    " the source is downloaded: copy that code into the source, and name it in auto_map"
                )


def _strings(value: object) -> list[str]:
    """All that a JSON value holds, however deep."""
    if isinstance(value, dict):
        return _strings(list(value.values()))
    if isinstance(value, list):
        return [text for each in value for text in _strings(each)]
    return [value] if isinstance(value, str) else []


@cache
def _copy_code_to_a_private_folder() -> object:
    """transformers copies code before it imports it: by default under HF_HOME, which may be read-only, or
    shared with a process that is halfway through the same copy."""
    from transformers import dynamic_module_utils

    folder = tempfile.TemporaryDirectory(prefix="batchyard-code-")
    dynamic_module_utils.HF_MODULES_CACHE = folder.name
    return folder  # the cache keeps it until the process ends
