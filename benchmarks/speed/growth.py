"""CPU time a request with ten times the callers, and with a ten times longer queue.

The first is the echo. In the second, callers wait for the model that sleeps. They send lists, so that
the queue grows long on few connections.
"""

from dataclasses import replace

from benchmarks import corpus
from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads

ITEMS = 16
"""In each list."""


def run(options: comparison.RaceOptions) -> list[Target]:
    options = replace(options, rounds=min(options.rounds, 3))
    return [of_callers(options), of_the_queue(options)]


def of_callers(options: comparison.RaceOptions) -> Target:
    return _tenfold(workloads.echo(), 1, "callers", options)


def of_the_queue(options: comparison.RaceOptions) -> Target:
    texts = corpus.texts()
    lists = (texts[at : at + ITEMS] for at in range(0, len(texts) - ITEMS + 1, ITEMS))
    asked = list(map(workloads.for_echo, lists))
    return _tenfold(replace(workloads.sleeping(8), questions=asked), ITEMS, "waiting", options)


def _tenfold(few: workloads.Workload, items: int, what: str, options: comparison.RaceOptions) -> Target:
    both = few, replace(few, callers=10 * few.callers)
    with comparison.lined_up(
        *(contestants.ours(each, f"{items * each.callers} {what}") for each in both)
    ) as field:
        results = comparison.race(field, options)
    reports.show(results, f"growth-{what}")
    return results.at_most(1.2, field[0].name, field[1].name, "cpu")
