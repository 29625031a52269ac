"""The gateway's Prometheus metrics: counts of its requests, and gauges read from Redis at a scrape."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from batchyard.errors import DeadlineExceeded, LoadError, ModelError, Overloaded
from batchyard.telemetry.overview import Overview
from batchyard.telemetry.prometheus import SECONDS_BUCKETS, BulkHistogram, HistogramSeries

_EXPECTED_ERRORS = (ModelError, LoadError, DeadlineExceeded, Overloaded)
"""The series of these errors start at zero, because Prometheus sees no increase in a first value."""


class GatewayMetrics:
    """Holds the request metrics. The event loop counts in them, and another thread may call `render`."""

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
        self._series_of = cache(self._create_series)

    def count_answers(self, model: str, seconds: Sequence[float]) -> None:
        answers, times = self._series_of(model)
        answers.inc(len(seconds))
        times.observe_all(seconds)

    def count_error(self, model: str, status: int, outcome: str) -> None:
        self._requests.labels(model, status, outcome).inc()

    def count_replays(self, model: str, items: int) -> None:
        self._replays.labels(model).inc(items)

    def render(self, overview: Overview | None, held_bytes: int) -> bytes:
        """Return the metrics as text. `overview` is None while Redis is down."""
        return generate_latest(self._registry) + generate_latest(_PoolGauges(overview, held_bytes))

    def _create_series(self, model: str) -> tuple[Counter, HistogramSeries]:
        for error in _EXPECTED_ERRORS:
            self._requests.labels(model, error.status, error.code)
        self._replays.labels(model)
        return self._requests.labels(model, 200, "ok"), self._seconds.labels(model)


class _PoolGauges:
    def __init__(self, overview: Overview | None, held_bytes: int) -> None:
        self._overview, self._held_bytes = overview, held_bytes

    def collect(self) -> Iterator[GaugeMetricFamily]:
        pools = self._overview.pools if self._overview else []
        models = [(pool.name, model) for pool in pools for model in pool.models]
        stages = [(pool.name, stage, overview) for pool in pools for stage, overview in pool.crews.items()]
        yield _gauge("redis_up", "Whether the gateway could read Redis", "", [(self._overview is not None,)])
        yield _gauge(
            "gateway_held_bytes", "The bytes of bodies and unsent answers", "", [(self._held_bytes,)]
        )
        yield _gauge(
            "queue_depth",
            "The items that wait for a stage",
            "pool stage model",
            (
                (pool, stage, m.name, traffic.queued)
                for pool, m in models
                for stage, traffic in m.traffic.stages.items()
            ),
        )
        yield _gauge(
            "running_items",
            "The items that a stage's processes hold",
            "pool stage",
            ((pool, stage, overview.running) for pool, stage, overview in stages),
        )
        yield _gauge(
            "replicas",
            "The processes that are ready",
            "pool stage",
            (
                (pool, stage, sum(each.ready for each in overview.replicas))
                for pool, stage, overview in stages
            ),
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
                (pool, sum(each.memory_bytes or 0 for replica in overview.replicas for each in replica.cache))
                for pool, stage, overview in stages
                if stage == "infer"
            ),
        )
        yield _gauge(
            "shared_memory_bytes",
            "The bytes of the tensors that wait in shared memory",
            "pool",
            ((pool.name, pool.shared_memory_bytes) for pool in pools),
        )


def _gauge(
    name: str, help: str, labels: str, rows: Iterable[tuple[*tuple[str, ...], float]]
) -> GaugeMetricFamily:
    """Build a gauge from rows, each of which holds the labels' values and then the sample's value."""
    family = GaugeMetricFamily(f"batchyard_{name}", help, labels=labels.split())
    for row in rows:
        family.add_metric(row[:-1], row[-1])
    return family
