"""Measures one to eight infer replicas of a model that sleeps as a GPU would, and each role's CPU time.

A device counts as busy while the model says that it sleeps. Each replica has three batches' worth of callers.
"""

import itertools
import tempfile
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import uvloop

from benchmarks import load
from benchmarks.processes import cpu_seconds
from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads

BATCH = 32
WARM_SECONDS = 3
ROLES = "redis", "gateway", "preprocess", "infer", "postprocess"


class ReplicaResult(NamedTuple):
    rate: float
    busy: float
    cpu: Mapping[str, float]


def run(options: comparison.ComparisonOptions) -> list[Target]:
    points = {count: _measure(count, 2 * options.seconds) for count in options.size((1, 2, 4, 6, 8), (1, 4))}
    reports.table(
        ["Replicas", "Requests/s", "Times one", "Device busy", *(f"{role}, µs" for role in ROLES)],
        (
            [
                str(count),
                f"{rate:,.0f}",
                f"{rate / points[1].rate:.2f}",
                f"{busy:.1%}",
                *(f"{cpu[role] * 1e6:.0f}" for role in ROLES),
            ]
            for count, (rate, busy, cpu) in points.items()
        ),
    )
    gain, busy = points[4].rate / points[1].rate, points[1].busy
    return [
        Target("the device is busy", f"{busy:.1%}", "at least 95%", busy >= 0.95),
        Target("four replicas / one", f"{gain:.2f}", "at least 3.6", gain >= 3.6),
    ]


def _measure(count: int, seconds: float) -> ReplicaResult:
    workload = workloads.sleeping(3 * BATCH * count, count)
    with (
        tempfile.NamedTemporaryFile() as log,
        contestants.serve_workload(workload, {"SLEEPER_LOG": log.name}) as stack,
    ):
        roles = stack.by_role() | {"redis": [each for each in stack.processes() if "redis" in each.name()]}

        def send(seconds: float, warmup: float) -> load.ClosedLoopResult:
            requests = itertools.cycle(workload.requests)
            return uvloop.run(load.closed_loop(stack.port, requests, seconds, warmup, workload.callers))

        send(WARM_SECONDS, 0)
        before, start = {role: cpu_seconds(roles[role]) for role in ROLES}, time.perf_counter() + 1
        done = send(seconds, 1)
        cpu = {role: (cpu_seconds(roles[role]) - before[role]) / len(done.every) for role in ROLES}
        sleeps = np.loadtxt(log.name).clip(start, start + seconds)
    return ReplicaResult(done.rate, np.diff(sleeps).sum() / seconds / count, cpu)
