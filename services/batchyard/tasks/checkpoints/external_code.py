"""Handles a checkpoint whose `auto_map` takes code from another repository, as in `org/name--module.Class`.

transformers would fetch that repository's latest commit at each load. Instead, the repository is resolved to
one commit with the source, and the checkpoint is loaded from a folder in which its code is local.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from batchyard.errors import LoadError
from batchyard.sources.listing import Listing
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.remote_code import FILES_THAT_NAME_CODE
from batchyard.tasks.checkpoints.sentence_refusals import transformer_folders

_REFERENCE = re.compile(r'"([\w.-]+/[\w.-]+?)--(?=[\w.]+")')
"""Matches the repository's part of a class's name, in JSON."""
_OWN_REFERENCE = re.compile(r'"(\w+)\.\w+"')


def find_repository(path: Path) -> str | None:
    """Return the `hf://` source that a checkpoint takes code from, if there is one. Raises LoadError."""
    names = sorted({name for _, auto_map in _auto_maps(path) for name in _REFERENCE.findall(auto_map)})
    if names[1:]:
        raise LoadError(
            f"the checkpoint takes code from both {names[0]} and {names[1]}, and only one other repository"
            " can be fixed to a commit: copy the code into the source, and name it in auto_map"
        )
    return f"hf://{names[0]}" if names else None


def join(path: Path, code: Path) -> dict[str, Path | bytes]:
    """Return the files of a checkpoint in which the code is local: each one's original, or its new bytes."""
    files: dict[str, Path | bytes] = {name: path / name for name in Listing.of_path(path).sizes}
    modules = [name for name in Listing.of_path(code).sizes if name.endswith(".py")]
    for file, auto_map in _auto_maps(path):
        own = {f"{module}.py" for module in _OWN_REFERENCE.findall(auto_map)}
        if shared := own.intersection(modules):
            raise LoadError(
                f"{file.name} takes code from both the checkpoint and another repository, and each has a"
                f" {min(shared)}: copy the code into the source, and name it in auto_map"
            )
        name = file.relative_to(path)
        files |= {str(name.parent / module): code / module for module in modules}
        local = {"auto_map": json.loads(_REFERENCE.sub('"', auto_map))}
        files[str(name)] = json.dumps(read_config(file) | local).encode()
    return files


def _auto_maps(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield each of transformers' files that has an `auto_map`, with that map as JSON."""
    for folder in transformer_folders(path):
        for name in FILES_THAT_NAME_CODE:
            if auto_map := read_config(file := folder / name, required=False).get("auto_map"):
                yield file, json.dumps(auto_map)
