"""Serves a workload with Ray Serve, with its logs, dashboard and usage reports turned off."""

import os
import secrets
import tempfile
from typing import Any

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"}
# Without a token, Ray writes one to the home folder.
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())

import ray
from ray import serve
from starlette.requests import Request

from benchmarks.peers import models


@serve.deployment(
    num_replicas=models.WORKERS,
    max_ongoing_requests=max(2 * models.BATCH, 64 // models.WORKERS),
    health_check_timeout_s=3600,  # The replica is frozen while other servers are measured.
    ray_actor_options={"num_cpus": 0},
    logging_config={"enable_access_log": False, "log_level": "ERROR"},
)
class RayDeployment:
    def __init__(self) -> None:
        self._predict = models.load()

    @serve.batch(max_batch_size=models.BATCH, batch_wait_timeout_s=models.WAIT_SECONDS)
    async def predict_batch(self, bodies: list[bytes]) -> list[Any]:
        return self._predict(bodies)

    async def __call__(self, request: Request) -> Any:
        body = await request.body()
        return await self.predict_batch(body) if models.BATCH > 1 else self._predict([body])[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder, log_to_driver=False)
        serve.start(http_options={"host": "127.0.0.1", "port": models.PORT})
        serve.run(RayDeployment.bind(), route_prefix=models.PATH, blocking=True)
