"""Serves a workload with Mosec."""

import os
from typing import Any

from benchmarks.peers import models

os.environ |= {"MOSEC_ADDRESS": "127.0.0.1", "MOSEC_PORT": str(models.PORT)}
os.environ |= {"MOSEC_TIMEOUT": "120000", "MOSEC_LOG_LEVEL": "error"}

import mosec  # Mosec reads those variables when it is imported.


class MosecWorker(mosec.Worker):
    def __init__(self) -> None:
        self._predict = models.load()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        return self._predict(data) if models.BATCH > 1 else self._predict([data])[0]


if __name__ == "__main__":
    server, wait = mosec.Server(), round(models.WAIT_SECONDS * 1000)
    server.append_worker(MosecWorker, models.WORKERS, models.BATCH, max_wait_time=wait, route=models.PATH)
    server.run()
