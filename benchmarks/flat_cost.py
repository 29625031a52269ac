"""Measures a built-in model whose calls take a fixed time whatever the batch, after a slow first call.

128 callers each send one text a request. A batch's size and time, and each role's use of the CPU, are printed
too, because they show what limits the rate when the device does not.
"""

import itertools
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import uvloop

from benchmarks import checked_requests, load, references, stack, stand_ins
from benchmarks.scenario import ScenarioOptions, Target, print_row

CALLERS, BATCH = 128, 32
MILLISECONDS = 5, 50, 200
WARM_SECONDS = 3
NETWORK = Path(__file__).with_name("custom") / "flat_encoder.py"
COSINE = 0.999
"""How close an answer must be to the reference. This allows for half precision on a GPU."""

_BATCH = re.compile(r'infer;dur=([\d.]+);desc="batch of (\d+)')


def run(_: ScenarioOptions) -> list[Target]:
    texts = [" ".join(stand_ins.WORDS[at : at + 6]) for at in range(0, 90, 6)]
    (vectors,) = references.vectors([stand_ins.small_encoder()], texts)
    targets = []
    with tempfile.TemporaryDirectory() as root:
        models = [_model(Path(root, f"flat-{each}"), each) for each in MILLISECONDS]
        with stack.serving(stack.pool(), *models) as server:
            for milliseconds in MILLISECONDS:
                server.wait_for_engine(name := f"flat-{milliseconds}")
                requests = [
                    checked_requests.of_text(name, *each, COSINE) for each in zip(texts, vectors, strict=True)
                ]
                target = _measure(server, itertools.cycle(requests), milliseconds)
                targets += [target] if milliseconds >= 50 else []
    return targets


def _measure(server: stack.Stack, requests: Iterator[load.CheckedRequest], milliseconds: int) -> Target:
    def cpu_seconds() -> dict[str, float]:
        return stack.cpu_by_role(server.program.process.pid) | {"callers": time.process_time()}

    subject, seconds = f"flat cost, {milliseconds} ms a call", max(4, 40 * milliseconds / 1000)
    before, started = cpu_seconds(), time.perf_counter()
    done = uvloop.run(load.closed_loop(server.port, requests, seconds, WARM_SECONDS, CALLERS))
    took, after = time.perf_counter() - started, cpu_seconds()

    batches = [found for each in done.measured for found in _BATCH.findall(each.timing)]
    share = done.rate / (BATCH * 1000 / milliseconds)
    measured = f"{done.rate:,.0f} texts/s, {share:.0%} of the rate of full batches"
    call, size = (statistics.median(map(float, each)) for each in zip(*batches, strict=True))
    print_row(subject, measured)
    print_row("  the median text's batch", f"{size:.0f} texts in {call:.1f} ms")
    print_row(
        "  cores in use", ", ".join(f"{role} {(after[role] - before[role]) / took:.2f}" for role in after)
    )
    return Target(subject, measured, "at least 90%", share >= 0.9)


def _model(folder: Path, milliseconds: int) -> stack.Document:
    shutil.copytree(stand_ins.small_encoder(), folder)
    shutil.copy(NETWORK, folder)
    (folder / "milliseconds.txt").write_text(str(milliseconds))
    stand_ins.update_json(folder / "config.json", auto_map={"AutoModel": f"{NETWORK.stem}.FlatEncoder"})
    spec = {"engine": "torch", "trustRemoteCode": True, "batching": {"maxSize": BATCH}}
    return stack.model(folder.name, f"file://{folder}", parameters={"normalize": True}, **spec)
