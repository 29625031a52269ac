"""Serves a workload with LitServe. It accepts no raw body, so a photo is sent as base64 in JSON."""

import base64
from typing import Any

import litserve

from benchmarks.peers import models


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self._predict = models.load()

    # `request` has no annotation, because FastAPI would act on one.
    def decode_request(self, request) -> Any:
        return base64.b64decode(request["inputs"]) if models.KIND == "image" else request

    def predict(self, x: Any) -> Any:
        return self._predict(x) if models.BATCH > 1 else self._predict([x])[0]


if __name__ == "__main__":
    wait = models.WAIT_SECONDS if models.BATCH > 1 else 0
    api = Api(max_batch_size=models.BATCH, batch_timeout=wait, api_path=models.PATH)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=models.WORKERS, timeout=120)
    # There is one HTTP server for each core, because they limit the echo's rate.
    http_servers = models.WORKERS * models.THREADS
    server.run(
        "127.0.0.1", models.PORT, num_api_servers=http_servers, log_level="error", generate_client_file=False
    )
