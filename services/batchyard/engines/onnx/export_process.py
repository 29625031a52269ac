"""Runs an export in a process of its own, where it cannot hold the GIL, leak, or crash the server."""

import os
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import msgspec

from batchyard.engines.interface import Recipe
from batchyard.engines.onnx.export_store import ExportFolder, ExportResult
from batchyard.errors import LoadError, describe
from batchyard.sources.store import DiskStore

BACKGROUND_NICENESS = 5
"""The niceness of a background export. It is moderate, since a busy server needs the export most."""


@dataclass(frozen=True)
class ExportRequest:
    """Holds everything that the export process needs, and is passed to it as JSON."""

    recipe: Recipe
    store: DiskStore
    export_folder: ExportFolder
    threads: int
    precision: str


def build(request: ExportRequest, *, background: bool) -> ExportResult:
    """Run the export process and return its result, unless the export already exists."""
    if result := request.export_folder.result():
        return result
    niceness = BACKGROUND_NICENESS if background else 0
    arguments = [msgspec.json.encode(request, enc_hook=str).decode(), str(niceness)]
    # The child exits when this pipe closes, which happens however this process ends.
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb"), os.fdopen(reader, "rb") as parent_pipe:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=parent_pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
    if result := request.export_folder.result():
        return result
    lines = ended.stderr.decode(errors="replace").strip().splitlines()
    if ended.returncode == 1 and lines:
        raise LoadError(f"the export to ONNX failed: {lines[-1]}")
    raise LoadError(f"the export to ONNX was ended with status {ended.returncode}")


def _main(encoded: str, niceness: str) -> None:
    os.nice(int(niceness))
    request = msgspec.json.decode(encoded, type=ExportRequest, dec_hook=lambda _, path: Path(path))
    store, export_folder, building = request.store, request.export_folder, threading.Event()
    threading.Thread(target=_exit_with_parent, args=(export_folder, building), daemon=True).start()
    with closing(store.hold(export_folder.folder)), store.writing(export_folder.folder):
        if export_folder.result():
            return
        building.set()
        try:
            from batchyard.engines.onnx import export

            result = export.build(
                request.recipe,
                export_folder.draft,
                request.threads,
                request.precision,
                reserve=lambda size: store.reserve(export_folder.folder, size, "the graph"),
            )
            export_folder.publish(result)
        finally:
            building.clear()


def _exit_with_parent(export_folder: ExportFolder, building: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    if building.is_set():  # Otherwise the draft belongs to another export process.
        export_folder.draft.clear()
    os._exit(2)


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except Exception as error:
        sys.exit(describe(error))
