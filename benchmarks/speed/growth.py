"""Checks that the CPU time for a request stays flat with ten times the callers, or ten times the queue.

The first case is the echo. In the second, callers wait for a model that sleeps. They send lists, so that the
queue grows long on few connections.
"""

from dataclasses import replace

from benchmarks import corpus
from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads

ITEMS = 16
"""The number of texts in each list."""


def run(options: comparison.ComparisonOptions) -> list[Target]:
    options = replace(options, rounds=min(options.rounds, 3))
    return [of_callers(options), of_the_queue(options)]


def of_callers(options: comparison.ComparisonOptions) -> Target:
    return _compare_tenfold(workloads.echo(), 1, "callers", options)


def of_the_queue(options: comparison.ComparisonOptions) -> Target:
    texts = corpus.texts()
    lists = (texts[at : at + ITEMS] for at in range(0, len(texts) - ITEMS + 1, ITEMS))
    requests = list(map(workloads.for_echo, lists))
    return _compare_tenfold(replace(workloads.sleeping(8), requests=requests), ITEMS, "waiting", options)


def _compare_tenfold(
    few: workloads.Workload, items: int, what: str, options: comparison.ComparisonOptions
) -> Target:
    both = few, replace(few, callers=10 * few.callers)
    with comparison.start_all(
        *(contestants.start_batchyard(each, f"{items * each.callers} {what}") for each in both)
    ) as started:
        results = comparison.run_rounds(started, options)
    reports.show(results, f"growth-{what}")
    return results.at_most(1.2, started[0].name, started[1].name, "cpu")
