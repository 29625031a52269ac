"""A model that returns its text's length, with 64 callers: the cost of the server alone."""

from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads


def run(options: comparison.RaceOptions) -> list[Target]:
    echo = workloads.echo()
    peers = [comparison.at_its_best(each, echo, (1, 32)) for each in contestants.ON_TORCH]
    with comparison.lined_up(contestants.ours(echo), *peers) as field:
        results = comparison.race(field, options)
    reports.show(results, "echo")
    return [results.at_least(2, contestants.LITSERVE.name), results.at_least(6, contestants.RAY.name)]
