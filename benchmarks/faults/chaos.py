"""Requests that each have an answer of their own, while processes, Redis and shared memory fail.

Two models share a pool with two replicas of each stage. An item sleeps a few milliseconds in every stage, and
its answer is a digest of the 8 KiB that crossed each hop. 64 callers send the requests, and never retry.

The seed fixes the requests, the faults, and after which request each strikes. The traffic waits for a fault
that is late, so all fall within it. A signal goes to a replica that the model's journal shows in the middle
of an item. First every kind of fault strikes a whole stack alone, and the kills twice: these give the
recovery times, which run from the fault to the answer. The rest come as a storm, and overlap.

Then the stack is left alone until shared memory and Redis are as they were when idle. Every kind of kill and
freeze has struck since either was last wiped. Last comes the control: the same run with
`BATCHYARD_REPLAY=false`, which must lose a request, and stops when it has.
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
from benchmarks.faults import numbered, schedule, verdicts
from benchmarks.faults.client import Client
from benchmarks.faults.journal import Journal
from benchmarks.faults.numbered import Numbered
from benchmarks.faults.outcomes import Outcome
from benchmarks.faults.rig import Rig, rigged, shm_folder
from benchmarks.faults.saboteur import REPLICAS, Saboteur
from benchmarks.faults.schedule import Fault, Strike
from benchmarks.faults.traffic import Callers
from benchmarks.faults.verdicts import Footprint, Tally
from benchmarks.load import Failed
from benchmarks.paths import KEPT
from benchmarks.scenario import Options, Target, say

CALLERS = 64
WORK = {"step": 0.003, "batch": 0.005, "item": 0.002}
CALM_REQUESTS = 200
SETTLING_SECONDS = 90
LOG = KEPT / "chaos.log"


@dataclass(frozen=True)
class ChaosOptions(Options):
    seed: int
    requests: int
    faults: int
    replay: bool


@dataclass(frozen=True)
class Record:
    outcomes: dict[int, Outcome]
    tally: Tally
    strikes: list[Strike]
    reruns: int
    """How many more times preprocess ran than there were items."""


@dataclass(frozen=True)
class Arena:
    rig: Rig
    journal: Journal

    def play(self, seed: int, requests: int, faults: int, until_a_loss: bool = False) -> Record:
        questions = list(itertools.islice(numbered.mixture(seed), requests))
        saboteur, before = Saboteur(self.rig, self.journal), self.journal.begun(Stage.PREPROCESS)
        self.rig.served.program.wait(saboteur.is_whole, "every replica to be up")
        outcomes = uvloop.run(
            self._play(questions, saboteur, schedule.plan(seed, requests, faults), until_a_loss)
        )
        items = sum(len(questions[position].digests) for position in outcomes)
        reruns = self.journal.begun(Stage.PREPROCESS) - before - items
        return Record(outcomes, verdicts.tally(questions, outcomes), saboteur.strikes, reruns)

    def calm(self) -> list[Outcome]:
        """Some requests with no fault, once the stack is whole."""
        counted = self.play(-1, CALM_REQUESTS, faults=0).tally
        if not (answers := verdicts.on_answers(counted, CALM_REQUESTS)).met:
            raise Failed(f"with no fault: {answers.measured}")
        return counted.right

    async def _play(
        self, questions: Sequence[Numbered], saboteur: Saboteur, faults: Sequence[Fault], until_a_loss: bool
    ) -> dict[int, Outcome]:
        with Client(self.rig.served.port) as client:
            callers = Callers(client, questions, CALLERS)
            async with asyncio.TaskGroup() as group:
                calling = group.create_task(callers.run())
                harming = group.create_task(saboteur.carry_out(faults, callers, len(questions)))
                if until_a_loss:
                    loss = group.create_task(callers.first_failure.wait())
                    await asyncio.wait([calling, loss], return_when=asyncio.FIRST_COMPLETED)
                    for task in (calling, harming, loss):
                        task.cancel()
        return callers.outcomes


@contextmanager
def arena(replay: bool, log: Path) -> Iterator[Arena]:
    """The stack's log is left in `log`."""
    replicas = {stage.value: {"minReplicas": REPLICAS, "maxReplicas": REPLICAS} for stage in Stage}
    with shm_folder() as shm, tempfile.NamedTemporaryFile(buffering=0) as journal:
        options = WORK | {"journal": journal.name}
        models = [numbered.model(name, options, batching={"maxSize": 8}) for name in numbered.SALTS]
        with rigged(
            shm, stack.pool(**replicas), *models, env={"BATCHYARD_REPLAY": str(replay).lower()}
        ) as rig:
            try:
                yield Arena(rig, Journal(journal))
            finally:
                log.parent.mkdir(parents=True, exist_ok=True)
                log.write_bytes(rig.served.program.log.read_bytes())


def run(options: ChaosOptions) -> list[Target]:
    size = options.seed, options.requests, options.faults
    say(
        f"seed {options.seed}",
        f"{options.requests:,} requests, {options.faults} faults; the log goes to {LOG}",
    )
    with arena(options.replay, LOG) as ring:
        ring.calm()
        idle, started = _idle_footprint(ring.rig), time.perf_counter()
        record = ring.play(*size)
        targets = _judge(record, options.requests, time.perf_counter() - started)
        targets += _settle(ring.rig, idle)
        targets += [verdicts.on_transport("through shared memory, afterwards", ring.calm())]
    if options.replay:
        with arena(False, LOG.with_stem("chaos-control")) as ring:
            ring.calm()
            control = ring.play(*size, until_a_loss=True)
        targets += [verdicts.on_control(control.tally, control.strikes)]
    return targets


def _judge(record: Record, requests: int, seconds: float) -> list[Target]:
    times = verdicts.recoveries(record.strikes, record.outcomes)
    for kind in schedule.KINDS:
        hits = [each.hit for each in record.strikes if each.fault.kind == kind]
        alone = " and ".join(f"{each:.1f} s" for each in times.get(kind, ()))
        say(str(kind), f"{sum(map(bool, hits))} of {len(hits)} hit" + (alone and f"; alone, over in {alone}"))
    slowest = max(each.latency for each in record.outcomes.values())
    say(
        "the traffic",
        f"{seconds:.0f} s, {record.reruns:,} items run again, the slowest request {slowest:.1f} s",
    )
    targets = [
        verdicts.on_answers(record.tally, requests),
        verdicts.on_strikes(record.strikes),
        verdicts.on_transport("through shared memory", record.tally.right),
    ]
    if any(each.fault.alone for each in record.strikes):
        targets.append(verdicts.on_recovery(times))
    return targets


def _idle_footprint(rig: Rig) -> Footprint:
    rig.served.program.wait(lambda: not rig.footprint().work(), "the stack to be idle")
    time.sleep(2)  # in which every process beats, and so has all its keys
    return rig.footprint()


def _settle(rig: Rig, idle: Footprint) -> list[Target]:
    """Only watches: a request might do the clearing up."""
    started, judges = time.perf_counter(), (verdicts.on_shared_memory, verdicts.on_redis)
    targets = [judge(idle, rig.footprint(), 0) for judge in judges]
    while not all(each.met for each in targets) and time.perf_counter() < started + SETTLING_SECONDS:
        time.sleep(1)
        now, seconds = rig.footprint(), time.perf_counter() - started
        targets = [
            last if last.met else judge(idle, now, seconds)
            for last, judge in zip(targets, judges, strict=True)
        ]
    return targets
