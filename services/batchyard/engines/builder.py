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
from batchyard.engines.store import Slot, Verdict
from batchyard.errors import LoadError, describe
from batchyard.sources.store import Store

BACKGROUND_NICENESS = 5
"""Requests come first, but a server that is never idle needs the faster engine most."""


@dataclass(frozen=True)
class Order:
    """All that the builder's process is told."""

    recipe: Recipe
    store: Store
    slot: Slot
    threads: int
    precision: str


def build(order: Order, *, background: bool) -> Verdict:
    """Waits for the export, unless another process has made it."""
    if verdict := order.slot.verdict():
        return verdict
    niceness = BACKGROUND_NICENESS if background else 0
    arguments = [msgspec.json.encode(order, enc_hook=str).decode(), str(niceness)]
    # The builder exits when this pipe closes, which it does however this process ends.
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb"), os.fdopen(reader, "rb") as lifeline:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=lifeline,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
    if verdict := order.slot.verdict():
        return verdict
    lines = ended.stderr.decode(errors="replace").strip().splitlines()
    if ended.returncode == 1 and lines:
        raise LoadError(f"the export to ONNX failed: {lines[-1]}")
    raise LoadError(f"the export to ONNX was ended with status {ended.returncode}")


def _main(encoded: str, niceness: str) -> None:
    os.nice(int(niceness))
    order = msgspec.json.decode(encoded, type=Order, dec_hook=lambda _, path: Path(path))
    store, slot, building = order.store, order.slot, threading.Event()
    threading.Thread(target=_exit_with_parent, args=(slot, building), daemon=True).start()
    with closing(store.hold(slot.folder)), store.writing(slot.folder):
        if slot.verdict():
            return
        building.set()
        try:
            from batchyard.engines import export

            verdict = export.build(
                order.recipe,
                slot.draft,
                order.threads,
                order.precision,
                reserve=lambda size: store.reserve(slot.folder, size, "the graph"),
            )
            slot.publish(verdict)
        finally:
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
