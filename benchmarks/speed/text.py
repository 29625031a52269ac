"""MiniLM, with 64 callers who each send one paragraph a request.

Then an open loop: requests come at random times, at a given rate, whether or not earlier ones are answered.
"""

import itertools
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager

import httpx
import numpy as np
import uvloop

from batchyard.system.hardware import has_cuda_driver
from benchmarks import corpus, load
from benchmarks.scenario import Target, print_row
from benchmarks.speed import comparison, contestants, reports, workloads
from benchmarks.speed.contestants import BARE, MOSEC_ONNX, ON_TORCH, OURS, Entrant

BFLOAT16, INT8 = f"{OURS}, bfloat16", f"{OURS}, int8"
SHARES = 0.25, 0.5, 0.7, 0.85
"""Of the rate that Batchyard reached in the closed loop."""


def run(options: comparison.RaceOptions) -> list[Target]:
    """With a GPU, what runs only on a CPU is left out."""
    on_gpu, text = has_cuda_driver(), workloads.text()
    peers = [
        comparison.at_its_best(each, text, (1, 8, 32) if on_gpu else (1, 4))
        for each in (ON_TORCH if on_gpu else (*ON_TORCH, MOSEC_ONNX))
    ]
    variants = [_variant(0.998, precision="bfloat16")]
    if on_gpu:
        variants += [_variant(engine="compile")]
    else:
        variants += [_variant(0.97, precision="int8"), _variant(engine="torch")]
    with comparison.lined_up(contestants.ours(text), contestants.bare(text), *variants, *peers) as field:
        results = comparison.race(field, options)
        reports.show(results, "text")
        best = results.fastest(ON_TORCH)
        rates = [share * results.median(OURS) for share in SHARES]
        _offer([each for each in field if each.name in (OURS, best, MOSEC_ONNX.name)], rates, options.seconds)
        cosines = {each.name: _mean_cosine(each) for each in field if each.name in (BFLOAT16, INT8)}
    targets = [results.at_least(1.8, best), results.at_least(0.85, BARE)]
    if not on_gpu:
        close = Target("int8, mean cosine", f"{cosines[INT8]:.4f}", "at least 0.99", cosines[INT8] >= 0.99)
        targets += [results.at_least(1.2, MOSEC_ONNX.name), results.at_least(1.35, OURS, INT8), close]
    return targets


def _variant(cosine: float = workloads.USUAL_COSINE, **spec: str) -> AbstractContextManager[Entrant]:
    """Batchyard with more in its spec. `cosine` is how close its answers must be."""
    return contestants.ours(workloads.text(cosine).with_spec(**spec), ", ".join([OURS, *spec.values()]))


def _offer(field: Sequence[Entrant], rates: Sequence[float], seconds: float) -> None:
    curves: dict[str, list[tuple[float, float, float]]] = {each.name: [] for each in field}
    for rate, entrant in itertools.product(rates, field):
        with comparison.awake(entrant):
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


def _mean_cosine(entrant: Entrant) -> float:
    url, body = f"http://127.0.0.1:{entrant.port}/models/text", json.dumps({"inputs": corpus.texts()})
    with comparison.awake(entrant):
        vectors = httpx.post(url, content=body, timeout=120, trust_env=False).raise_for_status().json()
    cosines = (np.array(vectors) * workloads.vectors()).sum(1) / np.linalg.norm(vectors, axis=1)
    print_row(f"{entrant.name}, cosine", f"{cosines.mean():.5f}, at worst {cosines.min():.5f}")
    return float(cosines.mean())
