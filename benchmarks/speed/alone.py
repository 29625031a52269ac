"""One caller, of the text and of the echo. Each peer has all the cores, and waits for no batch."""

from dataclasses import replace

from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads
from benchmarks.speed.contestants import LITSERVE, ON_TORCH, RAY


def run(options: comparison.RaceOptions) -> list[Target]:
    options = replace(options, seconds=options.seconds / 2)
    text, echo = (_race(each, options) for each in (workloads.text(), workloads.echo()))
    quickest = min((each.name for each in ON_TORCH), key=lambda name: text.median(name, "p50"))
    return [text.at_most(1, quickest), echo.at_most(3, LITSERVE.name), echo.at_most(0.5, RAY.name)]


def _race(workload: workloads.Workload, options: comparison.RaceOptions) -> comparison.Results:
    workload = replace(workload, callers=1)
    peers = [contestants.peer(each, contestants.Setting(1, 1), workload) for each in ON_TORCH]
    with comparison.lined_up(contestants.ours(workload), *peers) as field:
        results = comparison.race(field, options)
    reports.show(results, f"{workload.name}-alone")
    return results
