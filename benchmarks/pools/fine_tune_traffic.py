"""Builds the traffic that the fine-tune scenarios share, and measures servers on it in alternating turns.

Each request is one paragraph, for an adapter of MiniLM that is drawn uniformly. The base gets the same
paragraphs in the same order. PEFT is too slow to give every answer beforehand, so only the requests to 20
evenly spaced adapters are checked. The base's are checked at the same positions, which costs the load
generator the same.
"""

import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import uvloop

from benchmarks import adapters, checked_requests, corpus, hub, load, references, stack
from benchmarks.checkpoints import MINILM
from benchmarks.load import BenchmarkError, CheckedRequest, Sample
from benchmarks.pools.options import PoolOptions
from benchmarks.scenario import alternating, print_row

CALLERS = 64
CHECKED_ADAPTERS, TEXTS_PER_ADAPTER = 20, 12
BASE = "base"


@dataclass(frozen=True)
class FineTuneTraffic:
    folders: dict[str, Path]
    """Each adapter's folder, by the name of its model."""
    checked: list[str]
    """The models whose answers are checked."""
    requests: list[CheckedRequest]
    base_requests: list[CheckedRequest]

    def models(self, **spec: object) -> list[stack.Document]:
        return [stack.model(name, f"file://{folder}", **spec) for name, folder in self.folders.items()]

    def with_checks(self) -> list[CheckedRequest]:
        return [each for each in self.requests if each.is_right]


def build(count: int, short_texts: bool = False) -> FineTuneTraffic:
    folders = {f"tuned-{number}": folder for number, folder in enumerate(adapters.of_minilm(count))}
    names, draws, base = list(folders), random.Random(0), hub.folder(MINILM)
    checked = [names[at] for at in sorted(set(np.linspace(0, count - 1, CHECKED_ADAPTERS).astype(int)))]
    texts = checked_requests.short_texts() if short_texts else corpus.texts()
    sample = texts[:TEXTS_PER_ADAPTER]
    answers = references.fine_tune_answers(base, [None, *(folders[name] for name in checked)], sample)
    vectors = dict(zip([BASE, *checked], np.array(answers, np.float32), strict=True))
    checked_requests.require_distinct(list(vectors.values()))

    def request(model: str, text: str, is_checked: bool) -> CheckedRequest:
        if is_checked:
            return checked_requests.of_text(model, text, vectors[model][sample.index(text)])
        return checked_requests.of_json(model, text, None)

    pairs = [
        (name, draws.choice(sample if name in checked else texts))
        for name in draws.choices(names, k=max(TEXTS_PER_ADAPTER * count, 2000))
    ]
    return FineTuneTraffic(
        folders,
        checked,
        [request(name, text, name in checked) for name, text in pairs],
        [request(BASE, text, name in checked) for name, text in pairs],
    )


@dataclass
class MeasuredServer:
    """A running server, its requests, and what it has achieved in its turns so far."""

    name: str
    port: int
    requests: Sequence[CheckedRequest]
    cpu_so_far: Callable[[], dict[str, float]]
    """Returns the CPU seconds that the server has used, for each role and in total."""
    rates: list[float] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    cpu: Counter[str] = field(default_factory=Counter)

    def send(self, seconds: float, start: int = 0) -> list[Sample]:
        """Run the callers from position `start` of the requests, without recording anything."""
        requests = itertools.islice(itertools.cycle(self.requests), start, None)
        return uvloop.run(load.closed_loop(self.port, requests, seconds, 0, CALLERS)).every

    def take_turn(self, seconds: float, start: int) -> None:
        """Measure up to the last answer, so that no server gains by leaving the long texts for later."""
        before = self.cpu_so_far()
        samples = self.send(seconds, start)
        self.rates.append(len(samples) / (samples[-1].answered - min(each.sent for each in samples)))
        self.samples += samples
        self.cpu.update({role: now - before[role] for role, now in self.cpu_so_far().items()})

    def share_of(self, other: "MeasuredServer") -> tuple[float, str]:
        """Return the median ratio of this server's rate to the other's, and a description with its range."""
        ratios = [one / two for one, two in zip(self.rates, other.rates, strict=True)]
        ratio = statistics.median(ratios)
        return ratio, f"{ratio:.1%} ({min(ratios):.0%} to {max(ratios):.0%})"


def from_stack(name: str, served: stack.Stack, requests: Sequence[CheckedRequest]) -> MeasuredServer:
    return MeasuredServer(name, served.port, requests, lambda: stack.cpu_by_role(served.program.process.pid))


@contextmanager
def serving_base(traffic: FineTuneTraffic, engine: str) -> Iterator[MeasuredServer]:
    """Serve MiniLM in a stack of its own. Beside its fine-tunes, it would run on their export."""
    with stack.serving(stack.pool(), stack.model(BASE, f"hf://{MINILM}", engine=engine)) as served:
        print_row("the base's engine", served.wait_for_engine(BASE))
        yield from_stack("the base", served, traffic.base_requests)


def load_all(served: stack.Stack, names: Sequence[str]) -> str:
    """Call each model once, wait until all are loaded on their final engine, and return its name."""
    uvloop.run(load.send_all(served.port, [checked_requests.of_json(name, "hello", None) for name in names]))
    deadline = time.monotonic() + load.REQUEST_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        models = served.models()
        if all(models[name]["state"] == "loaded" and not models[name]["optimizing"] for name in names):
            return ", ".join(sorted({models[name]["engine"] for name in names}))
        time.sleep(0.5)
    raise BenchmarkError(f"the {len(names):,} models were never all loaded on their final engine")


def run_rounds(servers: Sequence[MeasuredServer], options: PoolOptions) -> None:
    """Give each server a turn in every round. Within a round, all start at the same request."""
    for number in range(options.rounds):
        for server in alternating(servers, number):
            server.take_turn(options.seconds, number * len(server.requests) // options.rounds)
        rates = ", ".join(f"{server.name} {server.rates[-1]:,.1f}" for server in servers)
        print_row(f"round {number + 1}, requests/s", rates)
