"""The limit: Batchyard's own engine with no server, kept busy on every lane.

Texts are tokenized beforehand, and come 64 at a time, as they could from 64 callers.
Photos are decoded as they go. It prints its engine's name, and then a count and a rate for each line of
seconds that it reads.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batchyard.arrays import as_tensors
from batchyard.authoring import Item, Request
from batchyard.local.documents import from_yaml
from batchyard.registry.revisions import revision_of
from batchyard.settings import Settings
from batchyard.tasks import loading
from benchmarks import hub, stack
from benchmarks.speed import workloads


def main(name: str) -> None:
    workload, settings = (
        getattr(workloads, name)(),
        Settings(cache_dir=Path(stack.ENV["BATCHYARD_CACHE_DIR"])),
    )
    (declared,) = from_yaml(stack.as_yaml(workload.resource).encode(), Path(), None)
    fetched = loading.fetch(
        revision_of(name, declared.spec, declared.spec.source), settings, hub.no_files, weights=True
    )
    processor, model = loading.load_processor(fetched), loading.model_maker(fetched, settings)()

    def item(inputs: object) -> Item:
        return Item(as_tensors(processor.preprocess(Request(inputs)), "preprocess"))

    if name == "text":
        items = [item(json.loads(each.body)["inputs"]) for each in workload.questions]
        jobs = [
            lambda at=at: items[at : at + workload.callers] for at in range(0, len(items), workload.callers)
        ]
    else:
        jobs = [lambda body=each.body: [item(body)] for each in workload.questions]

    def keep_busy(queue: Iterator[Callable[[], list[Item]]], seconds: float) -> tuple[int, float]:
        count, started = 0, time.perf_counter()
        while time.perf_counter() < started + seconds:
            count += len(model.predict(next(queue)()))
        return count, count / (time.perf_counter() - started)

    while model.optimizing:
        time.sleep(0.1)
    print(model.engine, flush=True)
    with ThreadPoolExecutor(model.lanes) as lanes:
        for line in sys.stdin:
            done = lanes.map(keep_busy, [itertools.cycle(jobs)] * model.lanes, itertools.repeat(float(line)))
            print(*map(sum, zip(*done, strict=True)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
