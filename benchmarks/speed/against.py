"""Compares this checkout with other git revisions of Batchyard, and with nothing else.

Each revision runs its own `services` folder, on the libraries that are installed now and with this checkout's
workloads. Two stacks of the same code differ a little too, and `--against HEAD` shows by how much.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, reports, workloads

WORKLOADS = {"text": workloads.text, "image": workloads.image, "echo": workloads.echo}
MIN_RATIOS = {"text": 0.97, "image": 0.97, "echo": 0.85}
"""The share of each revision's rate that this checkout must reach. The echo magnifies every overhead."""


@dataclass(frozen=True)
class AgainstOptions(comparison.ComparisonOptions):
    workloads: Sequence[str]
    commits: Mapping[str, str]
    """The commit of each revision, by the name that the user gave."""


def run(options: AgainstOptions) -> list[Target]:
    return [target for name in options.workloads for target in _compare(WORKLOADS[name](), options)]


def _compare(workload: workloads.Workload, options: AgainstOptions) -> list[Target]:
    print(f"{workload.name}: {', '.join([contestants.BATCHYARD, *options.commits])}", flush=True)
    others = [contestants.start_commit(workload, commit, name) for name, commit in options.commits.items()]
    with comparison.start_all(contestants.start_batchyard(workload), *others) as started:
        results = comparison.run_rounds(started, options)
    reports.print_results(results)
    return [results.at_least(MIN_RATIOS[workload.name], name) for name in options.commits]
