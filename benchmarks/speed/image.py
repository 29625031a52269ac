"""Measures ResNet-50, with 16 callers who each send one 1280 by 960 JPEG a request."""

from batchyard.system.hardware import has_cuda_driver
from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads


def run(options: comparison.ComparisonOptions) -> list[Target]:
    image, batches = workloads.image(), (1, 4, 16) if has_cuda_driver() else (1, 4)
    peers = [comparison.start_tuned_peer(each, image, batches) for each in contestants.ON_TORCH]
    with comparison.start_all(
        contestants.start_batchyard(image), contestants.start_bare_engine(image), *peers
    ) as started:
        results = comparison.run_rounds(started, options)
    reports.show(results, "image")
    return [
        results.at_least(1.4, results.fastest(contestants.ON_TORCH)),
        results.at_least(0.9, contestants.BARE),
    ]
