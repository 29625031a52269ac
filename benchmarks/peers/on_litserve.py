"""LitServe. It takes no raw body, so a photo comes as base64 in JSON."""

import base64
from typing import Any

import litserve

from benchmarks.peers import models


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self._predict = models.load()

    def decode_request(self, request) -> Any:  # FastAPI would act on an annotation of the request
        return base64.b64decode(request["inputs"]) if models.KIND == "image" else request

    def predict(self, x: Any) -> Any:
        return self._predict(x) if models.BATCH > 1 else self._predict([x])[0]


if __name__ == "__main__":
    wait = models.WAIT_SECONDS if models.BATCH > 1 else 0
    api = Api(max_batch_size=models.BATCH, batch_timeout=wait, api_path=models.PATH)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=models.WORKERS, timeout=120)
    fronts = models.WORKERS * models.THREADS  # one for each core: they are what limits its echo
    server.run(
        "127.0.0.1", models.PORT, num_api_servers=fronts, log_level="error", generate_client_file=False
    )
