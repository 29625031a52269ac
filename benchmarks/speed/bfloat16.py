"""Compares `precision: bfloat16` with Batchyard's float32, on the workloads of `text` and `image`.

The cosines compare the two stacks' answers to each input: a text's vector, and a photo's 1,000 logits.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from batchyard.system.hardware import has_cuda_driver, has_x86_bfloat16
from benchmarks.scenario import Target, print_row
from benchmarks.speed import comparison, contestants, outputs, reports, workloads
from benchmarks.speed.contestants import BATCHYARD, Contestant

BFLOAT16 = f"{BATCHYARD}, bfloat16"
MIN_COSINE = 0.9999


def run(options: comparison.ComparisonOptions) -> list[Target]:
    if has_cuda_driver() or not has_x86_bfloat16():
        print_row("skipped", "this needs a CPU with AVX512-BF16 or AMX-BF16, and no GPU")
        return []
    return [
        *_compare(workloads.text(workloads.BFLOAT16_COSINE), 1.5, outputs.text_vectors, options),
        *_compare(workloads.image(workloads.BFLOAT16_SCORE), 1.6, outputs.photo_logits, options),
    ]


def _compare(
    workload: workloads.Workload,
    speedup: float,
    fetch: Callable[[Contestant], NDArray[np.float64]],
    options: comparison.ComparisonOptions,
) -> list[Target]:
    with comparison.start_all(
        contestants.start_batchyard(workload),
        contestants.start_batchyard(workload.with_spec(precision="bfloat16"), BFLOAT16),
    ) as started:
        results = comparison.run_rounds(started, options)
        cosines = outputs.cosines(*map(fetch, started))
    reports.show(results, f"{workload.name}-bfloat16")
    measured = f"{cosines.min():.5f} at worst, {cosines.mean():.5f} on average"
    is_close = bool(cosines.min() >= MIN_COSINE)
    return [
        results.at_least(speedup, BATCHYARD, BFLOAT16),
        Target(
            f"{workload.name}, cosine of bfloat16 to float32", measured, f"at least {MIN_COSINE}", is_close
        ),
    ]
