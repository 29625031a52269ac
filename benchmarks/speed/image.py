"""Measures ResNet-50, with 16 callers who each send one 1280 by 960 JPEG a request."""

from batchyard.system.hardware import has_cuda_driver
from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads


def run(options: comparison.ComparisonOptions) -> list[Target]:
    image, batches = workloads.image(), (1, 4, 16) if has_cuda_driver() else (1, 4)
    bare = [contestants.start_bare_engine(image)] if options.includes("bare") else []
    on_torch = contestants.ON_TORCH if options.includes("torch-peers") else ()
    peers = [comparison.start_tuned_peer(each, image, batches) for each in on_torch]
    with comparison.start_all(contestants.start_batchyard(image), *bare, *peers) as started:
        results = comparison.run_rounds(started, options)
    reports.show(results, "image")
    targets = [results.at_least(1.4, results.fastest(on_torch))] if peers else []
    return targets + ([results.at_least(0.9, contestants.BARE)] if bare else [])
