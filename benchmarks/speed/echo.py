"""A model that returns its text's length, with 64 callers: the cost of the server alone."""

from benchmarks.scenario import Target
from benchmarks.speed import entrants, races, reports, workloads


def run(options: races.RaceOptions) -> list[Target]:
    echo = workloads.echo()
    peers = [races.at_its_best(each, echo, (1, 32)) for each in entrants.ON_TORCH]
    with races.lined_up(entrants.ours(echo), *peers) as field:
        results = races.race(field, options)
    reports.show(results, "echo")
    return [results.at_least(2, entrants.LITSERVE.name), results.at_least(6, entrants.RAY.name)]
