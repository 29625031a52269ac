"""Serves models first come, first served, as the baseline for `crowded`.

`python -m benchmarks.pools.arrival_order FILE PORT` serves the file's models with Batchyard's loader and
engines, and evicts the least recently used. It is one process, so it pays nothing for Redis. Every processor
stays loaded. Consecutive items for one model form a batch, batches run side by side where the engine allows,
and the next model loads while they do.
"""

import asyncio
import sys
from collections import Counter, OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from aiohttp import web

from batchyard.authoring import Item, Model, Request
from batchyard.local.documents import DeclaredModel, DeclaredPool, from_yaml
from batchyard.settings import Settings
from batchyard.stage.json_values import encode_vector, to_json
from batchyard.tasks import loading
from benchmarks import direct


@dataclass(frozen=True)
class QueuedItem:
    model: str
    item: Item
    outputs: asyncio.Future[Any]


@dataclass(frozen=True)
class ServingModel:
    model: Model
    batches: set[asyncio.Task[None]] = field(default_factory=set)


class FifoServer:
    def __init__(self, file: Path) -> None:
        self._settings, declared = Settings.read(), from_yaml(file.read_bytes(), file.parent, None)
        (self._max_models,) = (
            each.spec.cache.max_models for each in declared if isinstance(each, DeclaredPool)
        )
        models = [each for each in declared if isinstance(each, DeclaredModel)]
        self._fetched = {each.name: direct.fetch(each, self._settings) for each in models}
        self._processors = {name: loading.load_processor(each) for name, each in self._fetched.items()}
        for processor in self._processors.values():
            loading.warm(processor)
        self._queue, self._arrival = deque[QueuedItem](), asyncio.Event()
        self._loaded, self._loads = OrderedDict[str, ServingModel](), Counter[str]()
        self._executors: dict[int, ThreadPoolExecutor] = {}

    async def predict(self, http: web.Request) -> web.Response:
        name, request = http.match_info["name"], Request(msgspec.json.decode(await http.read())["inputs"])
        item = direct.preprocess(self._processors[name], request)
        self._queue.append(queued := QueuedItem(name, item, asyncio.get_running_loop().create_future()))
        self._arrival.set()
        answer = self._processors[name].postprocess(request, await queued.outputs)
        return web.Response(
            body=to_json(encode_vector(answer), "the answer"), content_type="application/json"
        )

    async def describe(self, _: web.Request) -> web.Response:
        return web.json_response({"models": [{"name": n, "loads": self._loads[n]} for n in self._fetched]})

    async def serve_in_order(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                while not self._queue:
                    self._arrival.clear()
                    await self._arrival.wait()
                name, batch = self._queue[0].model, list[QueuedItem]()
                loaded, max_batch = await self._ensure_loaded(name), self._fetched[name].revision.max_batch
                while self._queue and self._queue[0].model == name and len(batch) < max_batch:
                    batch.append(self._queue.popleft())
                loaded.batches.add(task := group.create_task(self._run(loaded.model, batch)))
                task.add_done_callback(loaded.batches.discard)

    async def _ensure_loaded(self, name: str) -> ServingModel:
        if name not in self._loaded:
            if len(self._loaded) == self._max_models:
                await self._evict()
            make = loading.model_factory(self._fetched[name], self._settings)
            self._loaded[name] = ServingModel(await asyncio.to_thread(make))
            self._loads[name] += 1
        self._loaded.move_to_end(name)
        return self._loaded[name]

    async def _evict(self) -> None:
        _, oldest = self._loaded.popitem(last=False)
        await asyncio.gather(*oldest.batches)
        oldest.model.close()

    async def _run(self, model: Model, batch: list[QueuedItem]) -> None:
        if (concurrency := getattr(model, "concurrency", 1)) not in self._executors:
            self._executors[concurrency] = ThreadPoolExecutor(concurrency)
        running = self._executors[concurrency].submit(model.predict, [each.item for each in batch])
        for queued, outputs in zip(batch, await asyncio.wrap_future(running), strict=True):
            queued.outputs.set_result(outputs)


async def main(file: str, port: str) -> None:
    server, app = FifoServer(Path(file)), web.Application()
    app.add_routes([web.post("/models/{name}", server.predict), web.get("/models", server.describe)])
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", int(port)).start()
    await server.serve_in_order()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
