"""Runs the image workload on a tmpfs of 16 MiB, which another file fills for a third of the run.

64 callers send 1280x960 JPEGs to ResNet-50, and each answer is checked against transformers' own. An image's
tensor is 588 KiB, so those of the open requests would fill the tmpfs twice over. It is mounted in a namespace
that only the stack is in, and the benchmark reaches it through `/proc`.

`Server-Timing` says whether each tensor went through shared memory or Redis. A phase counts the requests that
began and ended within it.
"""

import asyncio
import errno
import itertools
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import uvloop

from benchmarks import checked_requests, stack
from benchmarks.checkpoints import RESNET
from benchmarks.faults.client import RawHttpClient
from benchmarks.faults.harness import start_harness
from benchmarks.faults.outcomes import Outcome, examples, shared_memory_share, shared_memory_shares
from benchmarks.faults.traffic import ClosedLoopCallers
from benchmarks.load import BenchmarkError, CheckedRequest
from benchmarks.scenario import ScenarioOptions, Target, print_row

NAME = "photos"
SIZE = 16 * 2**20
PHASES = ROOMY, FULL, ROOMY_AGAIN = "with room", "while full", "with room again"


@dataclass(frozen=True)
class SmallShmRecord:
    outcomes: list[Outcome]
    phases: dict[str, list[Outcome]]
    died: list[str]


def run(options: ScenarioOptions) -> list[Target]:
    if why := mount_error():
        return [Target("a 16 MiB tmpfs", f"NOT RUN, since none can be mounted: {why}", "a run", met=False)]
    to_send = checked_requests.large_photos(NAME)
    model = stack.model(NAME, f"hf://{RESNET}", engine=options.size("auto", "torch"))
    record = measure(model, to_send, *options.size((900, 64), (120, 16)))
    for name, outcomes in record.phases.items():
        print_row(f"through shared memory, {name}", f"{shared_memory_shares(outcomes)}, of {len(outcomes)}")
    return check_record(record)


def mount_error() -> str | None:
    """Return why a tmpfs cannot be mounted on this machine, or None if one can."""
    if not shutil.which("unshare"):
        return "there is no `unshare` here"
    with tempfile.TemporaryDirectory() as folder:
        trial = subprocess.run([*_on_a_tmpfs(folder), "true"], capture_output=True, text=True)
    return f"`unshare -rm` and `mount` gave: {trial.stderr.strip()}" if trial.returncode else None


def measure(
    model: stack.Document, to_send: Sequence[CheckedRequest], requests: int, callers: int
) -> SmallShmRecord:
    with (
        tempfile.TemporaryDirectory() as folder,
        start_harness(Path(folder), stack.pool(), model, launcher=_on_a_tmpfs(folder)) as harness,
    ):
        served = harness.served
        tmpfs = Path(f"/proc/{served.program.process.pid}/root{folder}")
        if shutil.disk_usage(tmpfs).total != SIZE:  # Make sure that we do not fill a real disk.
            raise BenchmarkError(f"{tmpfs} is not the tmpfs")
        served.wait_for_engine(NAME)
        served.send(*to_send)
        processes = {each: role for role, group in served.by_role().items() for each in group}
        sent = list(itertools.islice(itertools.cycle(to_send), requests))
        outcomes, edges = uvloop.run(_send_all(served.port, sent, callers, tmpfs / "filler"))
        alive = [*itertools.chain(*served.by_role().values())]
    phases = {
        name: [each for each in outcomes if start <= each.sent and each.answered <= end]
        for name, (start, end) in zip(PHASES, itertools.pairwise(edges), strict=True)
    }
    return SmallShmRecord(
        outcomes, phases, [role for process, role in processes.items() if process not in alive]
    )


def check_record(record: SmallShmRecord) -> list[Target]:
    bad = [each for each in record.outcomes if not each.is_right()]
    shares = {name: shared_memory_share(outcomes, "infer") for name, outcomes in record.phases.items()}
    was_exercised = all(record.phases.values()) and shares[FULL] < 0.5 < min(
        shares[ROOMY], shares[ROOMY_AGAIN]
    )
    return [
        Target("answers", f"{len(bad)} errors in {len(record.outcomes):,}{examples(bad)}", "none", not bad),
        Target("processes that died", ", ".join(record.died) or "none", "none", not record.died),
        Target(
            "images through shared memory",
            ", ".join(f"{share:.0%} {name}" for name, share in shares.items()),
            "most with room, and few while full",
            was_exercised,
        ),
    ]


def _on_a_tmpfs(folder: str) -> list[str]:
    script = f'mount -t tmpfs -o size={SIZE} tmpfs "$0" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]


async def _send_all(
    port: int, to_send: Sequence[CheckedRequest], count: int, filler: Path
) -> tuple[list[Outcome], list[float]]:
    """Send the requests, with the tmpfs full for the middle third. Also return the phases' boundaries."""
    with RawHttpClient(port) as client:
        callers, edges = ClosedLoopCallers(client, to_send, count), [time.perf_counter()]
        callers.allow(len(to_send))
        async with asyncio.TaskGroup() as group:
            group.create_task(callers.run())
            await callers.wait_until_sent(len(to_send) // 3)
            _fill(filler)
            edges.append(time.perf_counter())
            while callers.sent < len(to_send) * 2 // 3:
                await asyncio.sleep(0.005)
                _fill(filler)  # Each tensor that is read frees some space.
            edges.append(time.perf_counter())
            filler.unlink()
    return list(callers.outcomes.values()), [*edges, time.perf_counter()]


def _fill(filler: Path) -> None:
    with filler.open("ab", buffering=0) as file:
        try:
            while file.tell() < SIZE:
                file.write(bytes(2**18))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
