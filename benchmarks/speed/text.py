"""Measures MiniLM, with 64 callers who each send one paragraph a request.

An open loop follows, in which requests come at random times, whether or not earlier ones have been answered.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from batchyard.system.hardware import has_cuda_driver
from benchmarks.scenario import Target, print_row
from benchmarks.speed import comparison, contestants, outputs, reports, workloads
from benchmarks.speed.contestants import BARE, BATCHYARD, MOSEC_ONNX, ON_TORCH, Contestant

INT8 = f"{BATCHYARD}, int8"
LIGHT_SHARES, HEAVY_SHARES = (0.25, 0.5), (0.7, 0.85)
"""The open loop's rates, as shares of the rate that Batchyard reached in the closed loop.

The heavy ones have no target, and get one round.
"""


def run(options: comparison.ComparisonOptions) -> list[Target]:
    with comparison.start_all(*_starts(options)) as started:
        by_name, results = {each.name: each for each in started}, comparison.run_rounds(started, options)
        reports.show(results, "text")
        best = results.fastest(ON_TORCH) if options.includes("torch-peers") else None
        servers = [each for each in started if each.name in (BATCHYARD, best, MOSEC_ONNX.name)]
        light_loads = _measure_open_loop(servers, results.median(BATCHYARD), options)
        targets = [results.at_least(1.8, best)] if best else []
        if BARE in by_name:
            targets += [results.at_least(0.9, BARE)]
        if MOSEC_ONNX.name in by_name:
            targets += [results.at_least(1.2, MOSEC_ONNX.name)]
            targets += [each.at_most(1.25, MOSEC_ONNX.name) for each in light_loads]
        if INT8 in by_name:
            targets += [results.at_least(1.35, BATCHYARD, INT8), _check_int8(by_name[INT8])]
    return targets


def _starts(options: comparison.ComparisonOptions) -> list[AbstractContextManager[Contestant]]:
    """Return the chosen contestants. With a GPU, those that run only on a CPU are left out."""
    on_gpu, text = has_cuda_driver(), workloads.text()
    starts = [contestants.start_batchyard(text)]
    if options.includes("bare"):
        starts += [contestants.start_bare_engine(text)]
    if options.includes("variants") and on_gpu:
        starts += [_variant(workloads.BFLOAT16_COSINE, precision="bfloat16"), _variant(engine="compile")]
    elif options.includes("variants"):
        starts += [_variant(0.97, precision="int8"), _variant(engine="torch")]
    peers = [*ON_TORCH] if options.includes("torch-peers") else []
    if options.includes("mosec-onnx") and not on_gpu:
        peers += [MOSEC_ONNX]
    batches = (1, 8, 32) if on_gpu else (1, 4)
    return starts + [comparison.start_tuned_peer(each, text, batches) for each in peers]


def _variant(cosine: float = workloads.USUAL_COSINE, **spec: str) -> AbstractContextManager[Contestant]:
    """Start Batchyard with extra fields in its spec. `cosine` is how close its answers must be."""
    return contestants.start_batchyard(
        workloads.text(cosine).with_spec(**spec), ", ".join([BATCHYARD, *spec.values()])
    )


def _measure_open_loop(
    started: Sequence[Contestant], peak: float, options: comparison.ComparisonOptions
) -> list[comparison.ComparisonResults]:
    """Print and plot the latencies at every rate, and return the results of the light ones."""
    by_rate = {}
    for share in (*LIGHT_SHARES, *HEAVY_SHARES):
        print(name := f"text at {share:.0%} of our peak", flush=True)
        paced = replace(started[0].workload, name=name, rate=share * peak)
        by_rate[share * peak] = comparison.run_rounds(
            [replace(each, workload=paced) for each in started],
            options if share in LIGHT_SHARES else replace(options, rounds=1),
        )
    reports.show_latency(by_rate)
    return list(by_rate.values())[: len(LIGHT_SHARES)]


def _check_int8(contestant: Contestant) -> Target:
    cosines = outputs.cosines(outputs.text_vectors(contestant), workloads.vectors())
    print_row(f"{INT8}, cosine", f"{cosines.mean():.5f}, at worst {cosines.min():.5f}")
    return Target("int8, mean cosine", f"{cosines.mean():.4f}", "at least 0.99", bool(cosines.mean() >= 0.99))
