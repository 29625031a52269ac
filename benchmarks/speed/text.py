"""MiniLM, with 64 callers who each send one paragraph a request.

Then an open loop: requests come at random times, at a given rate, whether or not earlier ones are answered.
"""

import itertools
import json
from collections.abc import Sequence

import httpx
import numpy as np
import uvloop

from batchyard.hardware import has_cuda_driver
from benchmarks import load, workload
from benchmarks.scenario import Target
from benchmarks.speed import entrants, races, reports, workloads
from benchmarks.speed.entrants import BARE, MOSEC_ONNX, ON_TORCH, OURS, Entrant

INT8 = f"{OURS}, int8"
SHARES = 0.25, 0.5, 0.7, 0.85
"""Of the rate that Batchyard reached in the closed loop."""


def run(options: races.RaceOptions) -> list[Target]:
    text, batches = workloads.text(), (1, 8, 32) if has_cuda_driver() else (1, 4)
    peers = [races.at_its_best(each, text, batches) for each in (*ON_TORCH, MOSEC_ONNX)]
    int8 = entrants.ours(workloads.text(cosine=0.95).with_spec(precision="int8"), INT8)
    with races.lined_up(entrants.ours(text), entrants.bare(text), int8, *peers) as field:
        results = races.race(field, options)
        reports.show(results, "text")
        best = results.fastest(ON_TORCH)
        rates = [share * results.median(OURS) for share in SHARES]
        _offer([each for each in field if each.name in (OURS, best, MOSEC_ONNX.name)], rates, options.seconds)
        with races.awake(field[2]):
            cosines = _cosines(field[2])
    return [
        results.at_least(1.8, best),
        results.at_least(1.2, MOSEC_ONNX.name),
        results.at_least(0.85, BARE),
        results.at_least(1.35, OURS, INT8),
        Target(
            "int8, cosine to float32",
            f"{cosines.mean():.4f}, at worst {cosines.min():.4f}",
            "0.99",
            cosines.mean() >= 0.99,
        ),
    ]


def _offer(field: Sequence[Entrant], rates: Sequence[float], seconds: float) -> None:
    curves: dict[str, list[tuple[float, float, float]]] = {each.name: [] for each in field}
    for rate, entrant in itertools.product(rates, field):
        with races.awake(entrant):
            samples = uvloop.run(load.open_loop(entrant.port, entrant.workload.questions, rate, seconds))
        curves[entrant.name].append((rate, *(load.percentile(samples, rank) for rank in (50, 99))))
    reports.table(
        ["p50 and p99 in ms, at", *(f"{rate:,.0f} a second" for rate in rates)],
        (
            [name, *(f"{p50 * 1000:,.0f}; {p99 * 1000:,.0f}" for _, p50, p99 in points)]
            for name, points in curves.items()
        ),
    )
    reports.plot_latency(curves)


def _cosines(entrant: Entrant) -> np.ndarray:
    url, body = f"http://127.0.0.1:{entrant.port}/models/text", json.dumps({"inputs": workload.texts()})
    vectors = httpx.post(url, content=body, timeout=120, trust_env=False).raise_for_status().json()
    return (np.array(vectors) * workloads.vectors()).sum(1)
