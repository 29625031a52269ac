"""Compares a pool of a thousand declared models, ten of them active, with a pool of only those ten.

The models are copies of `examples/scale`, each with its own factor and its own file. They multiply three
numbers, so all the time goes to the stack and any overhead shows. 64 callers cycle through the active ones.

A shared machine's speed drifts by more than the target within seconds. So the two stacks take turns of one
second, and each is frozen while the other runs. A round is 15 such pairs on fresh stacks, once every source
has been resolved. There are five rounds.

Then MiniLM is added to a thousand models that are declared in one file: once at the end of that file, and
once in a new one. The time runs from saving the file to the first answer. The allowance for its load is the
load time of a copy that was declared from the start, measured after a third copy has paid for the imports.
"""

import itertools
import operator
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import httpx
import uvloop

from benchmarks import checked_requests, load, stack
from benchmarks.checkpoints import MINILM
from benchmarks.load import BenchmarkError
from benchmarks.paths import ROOT
from benchmarks.scenario import ScenarioOptions, Target, alternating, print_row

ACTIVE = 10
MAX_LOSS = 0.10
SLACK_SECONDS = 5


def run(options: ScenarioOptions) -> list[Target]:
    many = options.size(1000, 100)
    return [_compare(many, options), *_add_to(many)]


def _multipliers(count: int) -> list[stack.Document]:
    source = f"file://{ROOT}/examples/scale"
    code = {"model": "model:Scale", "processor": "model:Numbers"}
    return [
        stack.model(f"times-{at}", source, custom=code | {"options": {"factor": at}}) for at in range(count)
    ]


def _compare(many: int, options: ScenarioOptions) -> Target:
    rates: dict[int, list[float]] = {many: [], ACTIVE: []}
    for number in range(options.size(5, 1)):
        for declared, rate in _throughputs(alternating(list(rates), number), options.size(15, 2)).items():
            rates[declared].append(rate)
            print_row(f"round {number + 1}, {declared:,} declared", f"{rate:,.0f} requests/s")
    for declared, each in rates.items():
        print_row(f"{declared:,} declared", f"{statistics.median(each):,.0f} requests/s")
    ratios = [one / other for one, other in zip(*rates.values(), strict=True)]
    ratio = statistics.median(ratios)
    measured = f"{ratio:.0%} of the throughput with {ACTIVE} ({min(ratios):.0%} to {max(ratios):.0%})"
    return Target(f"{many:,} declared", measured, f"at least {1 - MAX_LOSS:.0%}", ratio >= 1 - MAX_LOSS)


def _throughputs(counts: Sequence[int], pairs: int) -> dict[int, float]:
    answers = {f"times-{at}": {"sent": "1 2 3", "y": [at, 2 * at, 3 * at]} for at in range(ACTIVE)}
    requests = [
        checked_requests.of_json(name, "1 2 3", partial(operator.eq, each)) for name, each in answers.items()
    ]
    rates: dict[int, list[float]] = {count: [] for count in counts}
    with ExitStack() as exits:
        stacks = {
            n: exits.enter_context(stack.serving(stack.pool(), *_multipliers(n), separate_files=True))
            for n in counts
        }
        for each in stacks.values():
            each.send(*requests * 10)
        for pair in range(pairs):
            for running, resting in itertools.permutations(alternating(counts, pair)):
                with stacks[resting].frozen():
                    turn = load.closed_loop(stacks[running].port, itertools.cycle(requests), 1, warmup=0.2)
                    rates[running].append(uvloop.run(turn).rate)
    return {count: statistics.mean(each) for count, each in rates.items()}


def _add_to(many: int) -> list[Target]:
    minilm, targets = partial(stack.model, source=f"hf://{MINILM}", engine="torch"), []
    with stack.serving(stack.pool(), *_multipliers(many), minilm("first"), minilm("twin")) as served:
        served.load("first")
        loading = served.load("twin")
        for name, file, where in (
            ("appended", "models.yaml", "their file"),
            ("apart", "new.yaml", "a new file"),
        ):
            request = checked_requests.for_embedder(name, MINILM)[0]
            with (served.folder / file).open("a") as text:
                text.write(stack.as_yaml(minilm(name)))
            saved = time.perf_counter()
            known = _wait_until_known(served, name) - saved
            seconds = served.send(request)[0].answered - saved
            print_row(
                f"a model added in {where}", f"known after {known:.2f} s, answered after {seconds:.2f} s"
            )
            wanted, met = f"at most {SLACK_SECONDS} s + {loading:.2f} s", seconds <= SLACK_SECONDS + loading
            targets.append(Target(f"added to {many:,}, in {where}", f"{seconds:.2f} s", wanted, met))
    return targets


def _wait_until_known(served: stack.Stack, name: str) -> float:
    deadline = time.perf_counter() + 60
    with httpx.Client(base_url=f"http://127.0.0.1:{served.port}", trust_env=False) as client:
        while client.get(f"/models/{name}").status_code == 404:
            if time.perf_counter() > deadline:
                raise BenchmarkError(f"{name} was not published")
            time.sleep(0.1)
    return time.perf_counter()
