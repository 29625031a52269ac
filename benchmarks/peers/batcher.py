"""Serves a workload from one FastAPI process with an in-memory queue, as a team might write for itself."""

import asyncio
import json
from typing import Any

import uvicorn
import uvloop
from fastapi import FastAPI, Request, Response

from benchmarks.peers import models

app, queue = FastAPI(), asyncio.Queue[tuple[bytes, asyncio.Future[Any]]]()


@app.post(models.PATH)
async def infer(request: Request) -> Response:
    queue.put_nowait((await request.body(), answer := asyncio.get_running_loop().create_future()))
    result = await answer
    return Response(
        result if isinstance(result, bytes) else json.dumps(result), media_type="application/json"
    )


async def run_batches(predict: models.Predict) -> None:
    while True:
        batch = [await queue.get()]
        await asyncio.sleep(models.WAIT_SECONDS if queue.qsize() + 1 < models.BATCH else 0)
        batch += [queue.get_nowait() for _ in range(min(queue.qsize(), models.BATCH - 1))]
        for (_, answer), result in zip(batch, predict([body for body, _ in batch]), strict=True):
            answer.set_result(result)


async def main() -> None:
    batches = asyncio.create_task(run_batches(models.load()))
    await uvicorn.Server(uvicorn.Config(app, port=models.PORT, log_level="error")).serve()
    batches.cancel()


if __name__ == "__main__":
    uvloop.run(main())
