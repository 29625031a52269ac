"""Measures MiniLM, with 64 callers who each send one paragraph a request.

An open loop follows, in which requests come at random times, whether or not earlier ones have been answered.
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
from benchmarks.speed.contestants import BARE, BATCHYARD, MOSEC_ONNX, ON_TORCH, Contestant

BFLOAT16, INT8 = f"{BATCHYARD}, bfloat16", f"{BATCHYARD}, int8"
SHARES = 0.25, 0.5, 0.7, 0.85
"""The open loop's rates, as shares of the rate that Batchyard reached in the closed loop."""


def run(options: comparison.ComparisonOptions) -> list[Target]:
    """Run the comparison. With a GPU, the contestants that run only on a CPU are left out."""
    on_gpu, text = has_cuda_driver(), workloads.text()
    peers = [
        comparison.start_tuned_peer(each, text, (1, 8, 32) if on_gpu else (1, 4))
        for each in (ON_TORCH if on_gpu else (*ON_TORCH, MOSEC_ONNX))
    ]
    variants = [_variant(0.998, precision="bfloat16")]
    if on_gpu:
        variants += [_variant(engine="compile")]
    else:
        variants += [_variant(0.97, precision="int8"), _variant(engine="torch")]
    with comparison.start_all(
        contestants.start_batchyard(text), contestants.start_bare_engine(text), *variants, *peers
    ) as started:
        results = comparison.run_rounds(started, options)
        reports.show(results, "text")
        best = results.fastest(ON_TORCH)
        rates = [share * results.median(BATCHYARD) for share in SHARES]
        _measure_open_loop(
            [each for each in started if each.name in (BATCHYARD, best, MOSEC_ONNX.name)],
            rates,
            options.seconds,
        )
        cosines = {each.name: _mean_cosine(each) for each in started if each.name in (BFLOAT16, INT8)}
    targets = [results.at_least(1.8, best), results.at_least(0.85, BARE)]
    if not on_gpu:
        close = Target("int8, mean cosine", f"{cosines[INT8]:.4f}", "at least 0.99", cosines[INT8] >= 0.99)
        targets += [results.at_least(1.2, MOSEC_ONNX.name), results.at_least(1.35, BATCHYARD, INT8), close]
    return targets


def _variant(cosine: float = workloads.USUAL_COSINE, **spec: str) -> AbstractContextManager[Contestant]:
    """Start Batchyard with extra fields in its spec. `cosine` is how close its answers must be."""
    return contestants.start_batchyard(
        workloads.text(cosine).with_spec(**spec), ", ".join([BATCHYARD, *spec.values()])
    )


def _measure_open_loop(started: Sequence[Contestant], rates: Sequence[float], seconds: float) -> None:
    curves: dict[str, list[tuple[float, float, float]]] = {each.name: [] for each in started}
    for rate, contestant in itertools.product(rates, started):
        with comparison.thawed(contestant):
            samples = uvloop.run(load.open_loop(contestant.port, contestant.workload.requests, rate, seconds))
        curves[contestant.name].append((rate, *(load.percentile(samples, rank) for rank in (50, 99))))
    reports.table(
        ["p50 and p99 in ms, at", *(f"{rate:,.0f} a second" for rate in rates)],
        (
            [name, *(f"{p50 * 1000:,.0f}; {p99 * 1000:,.0f}" for _, p50, p99 in points)]
            for name, points in curves.items()
        ),
    )
    reports.plot_latency(curves)


def _mean_cosine(contestant: Contestant) -> float:
    url, body = f"http://127.0.0.1:{contestant.port}/models/text", json.dumps({"inputs": corpus.texts()})
    with comparison.thawed(contestant):
        vectors = httpx.post(url, content=body, timeout=120, trust_env=False).raise_for_status().json()
    cosines = (np.array(vectors) * workloads.vectors()).sum(1) / np.linalg.norm(vectors, axis=1)
    print_row(f"{contestant.name}, cosine", f"{cosines.mean():.5f}, at worst {cosines.min():.5f}")
    return float(cosines.mean())
