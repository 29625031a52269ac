"""CPU time a request with ten times the callers, and with a ten times longer queue.

The first is the echo. In the second, callers wait for the model that sleeps.
"""

from dataclasses import replace

from benchmarks.scenario import Target
from benchmarks.speed import entrants, races, reports, workloads


def run(options: races.RaceOptions) -> list[Target]:
    options = replace(options, rounds=min(options.rounds, 3))
    return [
        _tenfold(workloads.echo(), "callers", options),
        _tenfold(workloads.sleeping(128), "waiting", options),
    ]


def _tenfold(workload: workloads.Workload, what: str, options: races.RaceOptions) -> Target:
    few, many = (replace(workload, callers=times * workload.callers) for times in (1, 10))
    with races.lined_up(*(entrants.ours(each, f"{each.callers} {what}") for each in (few, many))) as field:
        results = races.race(field, options)
    reports.show(results, f"growth-{what}")
    return results.at_most(1.2, field[0].name, field[1].name, "cpu")
