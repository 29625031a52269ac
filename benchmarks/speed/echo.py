"""Measures the cost of the server alone, with 64 callers and a model that returns its text's length."""

from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads


def run(options: comparison.ComparisonOptions) -> list[Target]:
    echo = workloads.echo()
    peers = [comparison.start_tuned_peer(each, echo, (1, 32)) for each in contestants.ON_TORCH]
    with comparison.start_all(contestants.start_batchyard(echo), *peers) as started:
        results = comparison.run_rounds(started, options)
    reports.show(results, "echo")
    return [results.at_least(2, contestants.LITSERVE.name), results.at_least(6, contestants.RAY.name)]
