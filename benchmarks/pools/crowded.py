"""Compares Batchyard with first come, first served, on twelve models with room for four.

The models are copies of MiniLM with perturbed weights, so that each answer shows which model gave it. Each of
64 callers sends one paragraph a request, to a model drawn from a Zipf distribution (s = 1). `arrival_order`
is the baseline. It has the same files, built engines and cache size, and gets the same sequence of requests.

The two take turns for three rounds. Throughput counts the answers in 15 s, after 4 s of warm-up. Latencies
and loads cover every request, including those that were open at the end. Every request must be answered in
less than 15 s. That limit detects starvation, since a starved request is still answered once the round's load
stops.
"""

import random
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import uvloop

from benchmarks import checked_requests, corpus, load, references, servers, stack
from benchmarks.load import CheckedRequest, Sample, percentile
from benchmarks.pools.options import PoolOptions
from benchmarks.pools.tuned import tuned_minilm
from benchmarks.scenario import Target, alternating, latencies, ms, print_row

MIN_RATIO = 3


@dataclass
class MeasuredServer:
    name: str
    endpoint: stack.Endpoint
    rates: list[float] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    loads: int = 0


def run(options: PoolOptions) -> list[Target]:
    count, max_models = options.size((12, 4), (3, 2))
    seconds, warmup = options.size((15, 4), (5, 1))
    folders = {f"tuned-{number}": tuned_minilm(number) for number in range(count)}
    requests = _requests(folders, corpus.texts()[: options.size(256, 16)])
    models = [stack.model(name, f"file://{path}", engine=options.engine) for name, path in folders.items()]
    with stack.serving(stack.pool(cache={"maxModels": max_models}), *models) as served:
        engines = [served.wait_for_engine(name) for name in folders]
        print_row("engines", ", ".join(f"{engines.count(each)} on {each}" for each in sorted(set(engines))))
        with _in_arrival_order(served.folder / "models.yaml") as baseline:
            pair = MeasuredServer("Batchyard", served), MeasuredServer("Arrival order", baseline)
            for server in pair:  # Warm both up, so that no round pays for imports or a cold disk.
                server.endpoint.send(*(each[0] for each in reversed(requests)))
            for number in range(options.size(3, 1)):
                for server in alternating(pair, number):
                    _run_round(server, _zipf(requests, seed=number), seconds, warmup)
    return _check_results(*pair, list(folders)[-1], seconds)


def _requests(folders: dict[str, Path], texts: Sequence[str]) -> list[list[CheckedRequest]]:
    vectors = references.vectors(list(folders.values()), texts)
    checked_requests.require_distinct(list(vectors))
    return [
        [checked_requests.of_text(name, text, vector) for text, vector in zip(texts, own, strict=True)]
        for name, own in zip(folders, vectors, strict=True)
    ]


def _zipf(by_model: Sequence[Sequence[CheckedRequest]], seed: int) -> Iterator[CheckedRequest]:
    draws, weights = random.Random(seed), [1 / rank for rank in range(1, len(by_model) + 1)]
    while True:
        yield draws.choice(draws.choices(by_model, weights)[0])


@contextmanager
def _in_arrival_order(file: Path) -> Iterator[stack.Endpoint]:
    port = servers.free_port()
    with servers.running([f"{__package__}.arrival_order", str(file), str(port)], stack.ENV) as program:
        endpoint = stack.Endpoint(port, program)
        program.wait(endpoint.models)
        yield endpoint


def _run_round(
    server: MeasuredServer, requests: Iterator[CheckedRequest], seconds: float, warmup: float
) -> None:
    before = server.endpoint.loads()
    done = uvloop.run(load.closed_loop(server.endpoint.port, requests, seconds, warmup))
    loads = server.endpoint.loads() - before
    server.rates.append(done.rate)
    server.samples += done.every
    server.loads += loads
    print_row(f"round {len(server.rates)}, {server.name}", f"{done.rate:.1f} requests/s, {loads} loads")


def _check_results(
    ours: MeasuredServer, baseline: MeasuredServer, rarest: str, seconds: float
) -> list[Target]:
    for each in (ours, baseline):
        loads = f"{each.loads} loads for {len(each.samples):,} requests"
        print_row(each.name, f"{statistics.median(each.rates):.1f} requests/s, {loads}")
        print_row("  every model", latencies(each.samples))
        print_row("  the rarest", latencies([sample for sample in each.samples if sample.model == rarest]))
    ratios = [one / other for one, other in zip(ours.rates, baseline.rates, strict=True)]
    ratio, longest = statistics.median(ratios), percentile(ours.samples, 100)
    faster = f"{ratio:.1f} times arrival order's throughput ({min(ratios):.1f} to {max(ratios):.1f})"
    answered = f"all {len(ours.samples):,} answered, the slowest in {ms(longest)}"
    return [
        Target("more models than room", faster, f"at least {MIN_RATIO}", ratio >= MIN_RATIO),
        Target("no starving", answered, f"under a round's {seconds} s", longest < seconds),
    ]
