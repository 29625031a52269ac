"""Runs an export in a process of its own, where it cannot hold the GIL, leak, or crash the server."""

import os
import subprocess
import sys
import threading
from pathlib import Path

from batchyard.engines.interface import Recipe
from batchyard.engines.store import Slot, Verdict
from batchyard.errors import LoadError, describe

BACKGROUND_NICENESS = 5
"""Requests come first, but a server that is never idle needs the faster engine most."""


class Build:
    def __init__(self, recipe: Recipe, slot: Slot, threads: int, *, background: bool) -> None:
        self._slot = slot
        niceness = BACKGROUND_NICENESS if background else 0
        arguments = map(str, (recipe.module, recipe.path, slot.folder, threads, niceness))
        # The builder exits when this pipe closes, which it does however this process ends.
        reader, writer = os.pipe()
        self._lifeline = os.fdopen(writer, "wb")
        with os.fdopen(reader, "rb") as lifeline:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                stdin=lifeline,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )

    def wait(self) -> Verdict:
        with self._lifeline:
            _, printed = self._process.communicate()
        if verdict := self._slot.verdict():
            return verdict
        lines = printed.decode(errors="replace").strip().splitlines()
        if self._process.returncode == 1 and lines:
            raise LoadError(f"the export to ONNX failed: {lines[-1]}")
        raise LoadError(f"the export to ONNX was ended with status {self._process.returncode}")

    def cancel(self) -> None:
        self._lifeline.close()
        try:
            self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:  # deep in native code; the next build clears its draft
            self._process.kill()


def _main(module: str, path: str, folder: str, threads: str, niceness: str) -> None:
    os.nice(int(niceness))
    slot, building = Slot(Path(folder)), threading.Event()
    threading.Thread(target=_exit_with_parent, args=(slot, building), daemon=True).start()
    with slot.locked():
        if slot.verdict():
            return
        building.set()
        slot.draft.clear()
        try:
            from batchyard.engines import export

            slot.publish(export.build(Recipe(module, Path(path)), slot.draft, int(threads)))
        finally:
            slot.draft.clear()
            building.clear()


def _exit_with_parent(slot: Slot, building: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    if building.is_set():  # otherwise the draft is another builder's
        slot.draft.clear()
    os._exit(2)


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except Exception as error:
        sys.exit(describe(error))
