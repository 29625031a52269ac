"""Checks that every request gets its own right answer while processes, Redis and shared memory fail.

Two models share a pool with two replicas of each stage. An item sleeps for about 1 ms in every stage,
and its answer is a digest of the 8 KiB that passed between the stages. 64 callers send the requests, and
never retry. A fifth of the requests are lists, whose items are cheap enough to travel as blocks.

The pool also has a tiny BERT and eight LoRA adapters of it, with different ranks, targets and heads. They get
a quarter of the requests, in runs, so that they share batches. Each answer must be PEFT's for that adapter.

The seed fixes the requests, the faults, and the request after which each fault is injected. The traffic waits
for a late fault, so every fault happens under load. A signal goes to a replica that the model's journal shows
in the middle of an item. First each kind of fault is injected alone into a healthy stack, and each kind of
kill twice. These give the recovery times, which run from the fault to the answer. The remaining faults
overlap.

Then the stack is left alone until shared memory and Redis are back to their idle size. Every kind of kill and
freeze has happened since either was last wiped. Last comes the control: the same faults with
`BATCHYARD_REPLAY=false` and without the fine-tunes, which must lose a request, and stops when it does.
"""

import asyncio
import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvloop

from batchyard.messages import Stage
from benchmarks import stack
from benchmarks.faults import chaos_checks, digest_requests, fine_tune_requests, schedule
from benchmarks.faults.chaos_checks import AnswerGroups, StorageUsage
from benchmarks.faults.client import RawHttpClient
from benchmarks.faults.digest_requests import DigestRequest
from benchmarks.faults.harness import Harness, shm_folder, start_harness
from benchmarks.faults.injector import REPLICAS, FaultInjector
from benchmarks.faults.journal import Journal
from benchmarks.faults.outcomes import Outcome
from benchmarks.faults.schedule import InjectedFault, PlannedFault
from benchmarks.faults.traffic import ClosedLoopCallers
from benchmarks.load import BenchmarkError, CheckedRequest
from benchmarks.paths import BUILD_DIR
from benchmarks.scenario import ScenarioOptions, Target, print_row

CALLERS = 64
WORK = {"step": 0.001, "batch": 0.004, "item": 0.0005}
FINE_TUNE_RUN, DIGEST_RUN = 9, 27
"""How many requests in a row go to the fine-tunes, and then to the other two models."""
FAULT_FREE_REQUESTS = 200
CLEANUP_SECONDS = 90
LOG = BUILD_DIR / "chaos.log"


@dataclass(frozen=True)
class ChaosOptions(ScenarioOptions):
    seed: int
    requests: int
    faults: int
    replay: bool


@dataclass(frozen=True)
class ChaosRecord:
    """What happened in one run."""

    outcomes: dict[int, Outcome]
    answers: AnswerGroups
    injected: list[InjectedFault]
    reruns: int
    """How many items preprocess ran, beyond one for each that was sent to the two digest models."""


@dataclass(frozen=True)
class ChaosRunner:
    """Sends traffic to one stack while faults are injected into it."""

    harness: Harness
    journal: Journal
    has_fine_tunes: bool

    def run_with_faults(
        self, seed: int, requests: int, faults: int, stop_at_first_loss: bool = False
    ) -> ChaosRecord:
        to_send = list(itertools.islice(self._mixture(seed), requests))
        injector = FaultInjector(self.harness, self.journal)
        before = self.journal.items_started(Stage.PREPROCESS)
        self.harness.served.program.wait(injector.is_healthy, "every replica to be up")
        outcomes = uvloop.run(
            self._send_all(to_send, injector, schedule.plan(seed, requests, faults), stop_at_first_loss)
        )
        sent = (each.request for each in outcomes.values())
        items = sum(len(each.digests) for each in sent if isinstance(each, DigestRequest))
        reruns = self.journal.items_started(Stage.PREPROCESS) - before - items
        return ChaosRecord(outcomes, chaos_checks.group_answers(to_send, outcomes), injector.injected, reruns)

    def run_without_faults(self) -> list[Outcome]:
        """Wait for a healthy stack, and send some requests, all of which must be answered correctly."""
        groups = self.run_with_faults(-1, FAULT_FREE_REQUESTS, faults=0).answers
        if not (answers := chaos_checks.check_answers(groups, FAULT_FREE_REQUESTS)).met:
            raise BenchmarkError(f"with no fault: {answers.measured}")
        return groups.right

    def _mixture(self, seed: int) -> Iterator[CheckedRequest]:
        digests, fine_tunes = digest_requests.mixture(seed), fine_tune_requests.mixture(seed)
        while True:
            yield from itertools.islice(digests, DIGEST_RUN)
            if self.has_fine_tunes:
                yield from itertools.islice(fine_tunes, FINE_TUNE_RUN)

    async def _send_all(
        self,
        to_send: Sequence[CheckedRequest],
        injector: FaultInjector,
        faults: Sequence[PlannedFault],
        stop_at_first_loss: bool,
    ) -> dict[int, Outcome]:
        with RawHttpClient(self.harness.served.port) as client:
            callers = ClosedLoopCallers(client, to_send, CALLERS)
            async with asyncio.TaskGroup() as group:
                calling = group.create_task(callers.run())
                injecting = group.create_task(injector.inject_all(faults, callers, len(to_send)))
                if stop_at_first_loss:
                    loss = group.create_task(callers.first_failure.wait())
                    await asyncio.wait([calling, loss], return_when=asyncio.FIRST_COMPLETED)
                    for task in (calling, injecting, loss):
                        task.cancel()
        return callers.outcomes


@contextmanager
def chaos_runner(replay: bool, log: Path, fine_tunes: bool) -> Iterator[ChaosRunner]:
    """Start the stack, and yield a runner for it. Afterwards the stack's log is saved in `log`."""
    replicas = {stage.value: {"minReplicas": REPLICAS, "maxReplicas": REPLICAS} for stage in Stage}
    with shm_folder() as shm, tempfile.NamedTemporaryFile(buffering=0) as journal:
        options = WORK | {"journal": journal.name}
        models = [
            digest_requests.model(name, options, batching={"maxSize": 8}) for name in digest_requests.SALTS
        ]
        models += fine_tune_requests.models() if fine_tunes else []
        with start_harness(
            shm, stack.pool(**replicas), *models, env={"BATCHYARD_REPLAY": str(replay).lower()}
        ) as harness:
            try:
                yield ChaosRunner(harness, Journal(journal), fine_tunes)
            finally:
                log.parent.mkdir(parents=True, exist_ok=True)
                log.write_bytes(harness.served.program.log.read_bytes())


def run(options: ChaosOptions) -> list[Target]:
    size = options.seed, options.requests, options.faults
    print_row(
        f"seed {options.seed}",
        f"{options.requests:,} requests, {options.faults} faults; the log goes to {LOG}",
    )
    with chaos_runner(options.replay, LOG, fine_tunes=True) as runner:
        runner.run_without_faults()
        idle, started = _idle_usage(runner.harness), time.perf_counter()
        record = runner.run_with_faults(*size)
        targets = _check_record(record, options.requests, time.perf_counter() - started)
        targets += _wait_for_cleanup(runner.harness, idle)
        targets += [
            chaos_checks.check_transport("through shared memory, afterwards", runner.run_without_faults())
        ]
    if options.replay:
        with chaos_runner(False, LOG.with_stem("chaos-control"), fine_tunes=False) as runner:
            runner.run_without_faults()
            control = runner.run_with_faults(*size, stop_at_first_loss=True)
        targets += [chaos_checks.check_control_run(control.answers, control.injected)]
    return targets


def _check_record(record: ChaosRecord, requests: int, seconds: float) -> list[Target]:
    times = chaos_checks.recoveries(record.injected, record.outcomes)
    for kind in schedule.KINDS:
        hits = [each.hit for each in record.injected if each.fault.kind == kind]
        alone = " and ".join(f"{each:.1f} s" for each in times.get(kind, ()))
        print_row(
            str(kind), f"{sum(map(bool, hits))} of {len(hits)} hit" + (alone and f"; alone, over in {alone}")
        )
    slowest = max(each.latency for each in record.outcomes.values())
    print_row(
        "the traffic",
        f"{seconds:.0f} s, {record.reruns:,} items run again, the slowest request {slowest:.1f} s",
    )
    targets = [
        chaos_checks.check_answers(record.answers, requests),
        chaos_checks.check_fine_tunes(record.answers.right),
        chaos_checks.check_injected_faults(record.injected),
        chaos_checks.check_blocks(record.injected),
        chaos_checks.check_transport("through shared memory", record.answers.right),
    ]
    if any(each.fault.alone for each in record.injected):
        targets.append(chaos_checks.check_recovery(times))
    return targets


def _idle_usage(harness: Harness) -> StorageUsage:
    harness.served.program.wait(lambda: not harness.storage_usage().item_data(), "the stack to be idle")
    time.sleep(2)  # In this time every process sends a heartbeat, and so creates all its keys.
    return harness.storage_usage()


def _wait_for_cleanup(harness: Harness, idle: StorageUsage) -> list[Target]:
    """Wait for shared memory and Redis to return to idle. No request is sent, as it might do the cleanup."""
    started, checks = time.perf_counter(), (chaos_checks.check_shared_memory, chaos_checks.check_redis)
    targets = [check(idle, harness.storage_usage(), 0) for check in checks]
    while not all(each.met for each in targets) and time.perf_counter() < started + CLEANUP_SECONDS:
        time.sleep(1)
        now, seconds = harness.storage_usage(), time.perf_counter() - started
        targets = [
            last if last.met else check(idle, now, seconds)
            for last, check in zip(targets, checks, strict=True)
        ]
    return targets
