"""Measures the infer process's memory over 200 loads and evictions.

Five real checkpoints, three on torch and two on ONNX Runtime, share a pool with room for two. They get
requests in turn, so every request loads one model and evicts another, which `GET /models` must confirm. Each
request holds eight texts or four photos. The resident set size is read after a second of rest, always at the
same point of the cycle and so with the same two models loaded.
"""

import time

from benchmarks import checked_requests, corpus, hub, references, stack
from benchmarks.checkpoints import E5, MINILM, RESNET
from benchmarks.load import BenchmarkError, CheckedRequest
from benchmarks.scenario import ScenarioOptions, Target, print_row

MODELS = {
    "minilm-torch": (MINILM, "torch"),
    "resnet-onnx": (RESNET, "onnx"),
    "e5-torch": (E5, "torch"),
    "minilm-onnx": (MINILM, "onnx"),
    "resnet-torch": (RESNET, "torch"),
}
MAX_MODELS = 2
MAX_CHANGE = 0.15


def run(options: ScenarioOptions) -> list[Target]:
    cycle = [_request(name, repo) for name, (repo, _) in MODELS.items()]
    models = [stack.model(name, f"hf://{repo}", engine=engine) for name, (repo, engine) in MODELS.items()]
    sizes: dict[int, int] = {}
    with stack.serving(stack.pool(cache={"maxModels": MAX_MODELS}), *models) as served:
        # If this worker is ever replaced, reading its memory fails the run.
        (infer,) = served.replicas("infer")
        for loads in options.size((10, 50, 100, 150, 200), (5, 10)):
            served.send(*cycle * ((loads - max(sizes, default=0)) // len(cycle)))
            time.sleep(1)
            _confirm(served, loads)
            sizes[loads] = infer.worker.memory_info().rss
            print_row(f"after {loads} loads", f"{sizes[loads] / 2**20:,.0f} MiB")
    first, last = min(sizes), max(sizes)
    change = sizes[last] / sizes[first] - 1
    wanted = f"within {MAX_CHANGE:.0%} of {sizes[first] / 2**20:,.0f} MiB after {first}"
    measured = f"{sizes[last] / 2**20:,.0f} MiB after {last} loads ({change:+.1%})"
    return [Target("no leak", measured, wanted, abs(change) <= MAX_CHANGE)]


def _request(name: str, repo: str) -> CheckedRequest:
    if repo == RESNET:
        return checked_requests.for_resnet(name, 4)
    texts = corpus.texts()[:8]
    return checked_requests.of_text(name, texts, references.vectors([hub.folder(repo)], texts)[0])


def _confirm(served: stack.Stack, loads: int) -> None:
    served.program.wait(lambda: served.loads() >= loads, f"{loads} loads to be reported")
    loaded = {name: each["engine"] for name, each in served.models().items() if each["state"] == "loaded"}
    expected = {name: engine for name, (_, engine) in list(MODELS.items())[-MAX_MODELS:]}
    if (served.loads(), loaded) != (loads, expected):
        raise BenchmarkError(
            f"{served.loads()} loads left {loaded} loaded, where {loads} should leave {expected}"
        )
