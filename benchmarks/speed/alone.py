"""Measures one caller's latency on the text and the echo. Each peer has all the cores, and does not batch."""

from dataclasses import replace

from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads
from benchmarks.speed.contestants import LITSERVE, ON_TORCH, RAY


def run(options: comparison.ComparisonOptions) -> list[Target]:
    options = replace(options, seconds=options.seconds / 2)
    text, echo = (_compare(each, options) for each in (workloads.text(), workloads.echo()))
    quickest = min((each.name for each in ON_TORCH), key=lambda name: text.median(name, "p50"))
    return [text.at_most(1, quickest), echo.at_most(3, LITSERVE.name), echo.at_most(0.5, RAY.name)]


def _compare(
    workload: workloads.Workload, options: comparison.ComparisonOptions
) -> comparison.ComparisonResults:
    workload = replace(workload, callers=1)
    peers = [contestants.start_peer(each, contestants.PeerSetting(1, 1), workload) for each in ON_TORCH]
    with comparison.start_all(contestants.start_batchyard(workload), *peers) as started:
        results = comparison.run_rounds(started, options)
    reports.show(results, f"{workload.name}-alone")
    return results
