"""The gateway's Prometheus metrics: its own requests, and how the pools stand in Redis at a scrape."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from batchyard.errors import DeadlineExceeded, LoadError, ModelError, Overloaded
from batchyard.telemetry.overview import Overview
from batchyard.telemetry.prometheus import SECONDS_BUCKETS, BulkHistogram

_FORESEEN = (ModelError, LoadError, DeadlineExceeded, Overloaded)
"""Their series start at zero, since Prometheus sees no rise in a series' first value."""


class GatewayMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "batchyard_requests", "Requests that ended", ["model", "status", "outcome"], registry=registry
        )
        self._seconds = BulkHistogram(
            "batchyard_request_seconds",
            "How long an answer took to begin",
            ["model"],
            registry=registry,
            buckets=SECONDS_BUCKETS,
        )
        self._replays = Counter(
            "batchyard_replays", "Items that were sent again", ["model"], registry=registry
        )
        self._of_answers = cache(self._begin)

    def count_answers(self, model: str, seconds: Sequence[float]) -> None:
        answers, times = self._of_answers(model)
        answers.inc(len(seconds))
        times.observe_all(seconds)

    def count_error(self, model: str, status: int, outcome: str) -> None:
        self._requests.labels(model, status, outcome).inc()

    def count_replays(self, model: str, items: int) -> None:
        self._replays.labels(model).inc(items)

    def render(self, overview: Overview | None, held_bytes: int) -> bytes:
        """There is no overview while Redis is away."""
        return generate_latest(self._registry) + generate_latest(_Gauges(overview, held_bytes))

    def _begin(self, model: str) -> tuple[Counter, BulkHistogram]:
        for error in _FORESEEN:
            self._requests.labels(model, error.status, error.code)
        self._replays.labels(model)
        return self._requests.labels(model, 200, "ok"), self._seconds.labels(model)


class _Gauges:
    def __init__(self, overview: Overview | None, held_bytes: int) -> None:
        self._overview, self._held_bytes = overview, held_bytes

    def collect(self) -> Iterator[GaugeMetricFamily]:
        pools = self._overview.pools if self._overview else []
        models = [(pool.name, model) for pool in pools for model in pool.models]
        crews = [(pool.name, stage, crew) for pool in pools for stage, crew in pool.crews.items()]
        yield _gauge("redis_up", "Whether the gateway could read Redis", "", [(self._overview is not None,)])
        yield _gauge("gateway_held_bytes", "Of bodies and unsent answers", "", [(self._held_bytes,)])
        yield _gauge(
            "queue_depth",
            "The items that wait for a stage",
            "pool stage model",
            (
                (pool, stage, m.name, flow.queued)
                for pool, m in models
                for stage, flow in m.traffic.stages.items()
            ),
        )
        yield _gauge(
            "running_items",
            "The items that a stage's processes hold",
            "pool stage",
            ((pool, stage, crew.running) for pool, stage, crew in crews),
        )
        yield _gauge(
            "replicas",
            "The processes that are ready",
            "pool stage",
            ((pool, stage, sum(each.ready for each in crew.replicas)) for pool, stage, crew in crews),
        )
        yield _gauge(
            "model_failed",
            "Whether the model cannot be loaded",
            "pool model",
            ((pool, model.name, model.state == "failed") for pool, model in models),
        )
        yield _gauge(
            "cache_bytes",
            "What the loaded models take, in all infer replicas",
            "pool",
            (
                (pool, sum(each.memory_bytes or 0 for replica in crew.replicas for each in replica.cache))
                for pool, stage, crew in crews
                if stage == "infer"
            ),
        )
        yield _gauge(
            "shared_memory_bytes",
            "Of the tensors that wait in shared memory",
            "pool",
            ((pool.name, pool.shared_memory_bytes) for pool in pools),
        )


def _gauge(
    name: str, help: str, labels: str, rows: Iterable[tuple[*tuple[str, ...], float]]
) -> GaugeMetricFamily:
    """Each row is its labels' values, and then its own."""
    family = GaugeMetricFamily(f"batchyard_{name}", help, labels=labels.split())
    for row in rows:
        family.add_metric(row[:-1], row[-1])
    return family
