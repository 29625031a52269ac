"""The gateway's Prometheus metrics: counts of its requests, and gauges read from Redis at a scrape."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from batchyard.errors import DeadlineExceeded, LoadError, ModelError, Overloaded
from batchyard.gateway.telemetry.histogram import LatencyHistogram
from batchyard.gateway.telemetry.rollouts import RolloutMetrics
from batchyard.gateway.telemetry.usage import UsageMetrics
from batchyard.telemetry.overview import Overview

_EXPECTED_ERRORS = (ModelError, LoadError, DeadlineExceeded, Overloaded)
"""The series of these errors start at zero, because Prometheus sees no increase in a first value."""


class _ModelSeries:
    """The request metrics of one model."""

    def __init__(self) -> None:
        self.requests = Counter({(200, "ok"): 0} | {(each.status, each.code): 0 for each in _EXPECTED_ERRORS})
        """The requests that ended, by status and outcome."""
        self.latencies, self.replays = LatencyHistogram(), 0


class GatewayMetrics:
    """Holds the request metrics. The event loop counts in them, and another thread may call `render`.

    They are plain numbers by model until a scrape, so that a deleted model's series go in one step.
    """

    def __init__(self) -> None:
        self._models = defaultdict[str, _ModelSeries](_ModelSeries)
        self.usage, self.rollouts = UsageMetrics(), RolloutMetrics()
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        self._registry.register(self.usage)
        self._registry.register(self.rollouts)

    def count_answers(self, model: str, seconds: Sequence[float]) -> None:
        series = self._models[model]
        series.requests[200, "ok"] += len(seconds)
        series.latencies.add(seconds)

    def count_error(self, model: str, status: int, outcome: str) -> None:
        self._models[model].requests[status, outcome] += 1

    def count_replays(self, model: str, items: int) -> None:
        self._models[model].replays += items

    def retain_models(self, exists: Callable[[str], bool]) -> None:
        """Drop the series of the models that no longer exist. Those of requests that named none stay."""
        for model in [model for model in self._models if model and not exists(model)]:
            del self._models[model]

    def render(self, overview: Overview | None, held_bytes: int) -> bytes:
        """Return the metrics as text. `overview` is None while Redis is down."""
        return generate_latest(self._registry) + generate_latest(_PoolGauges(overview, held_bytes))

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "batchyard_requests", "Requests that ended", labels=["model", "status", "outcome"]
        )
        seconds = HistogramMetricFamily(
            "batchyard_request_seconds", "How long an answer took to begin", labels=["model"]
        )
        replays = CounterMetricFamily("batchyard_replays", "Items that were sent again", labels=["model"])
        # The dictionaries are copied, because the event loop may add to them meanwhile.
        for model, series in self._models.copy().items():
            for (status, outcome), count in dict(series.requests).items():
                requests.add_metric([model, str(status), outcome], count)
            if model:  # Otherwise these are the requests that named no served model, and have no times.
                seconds.add_metric([model], series.latencies.buckets(), series.latencies.seconds)
                replays.add_metric([model], series.replays)
        return iter((requests, seconds, replays))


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
            "rollout_state",
            "1 for the state of a model's update: testing, waiting or rejected",
            "pool model state",
            ((pool, model.name, model.rollout.state, 1) for pool, model in models if model.rollout),
        )
        yield _gauge(
            "breaker_open",
            "Whether a circuit breaker refuses this key, or every caller if the key is empty",
            "pool model key",
            (
                (pool, model.name, key, is_open)
                for pool, model in models
                for key, is_open in ({"": False} | {each.key: True for each in model.breakers}).items()
            ),
        )
        yield _gauge(
            "cache_bytes",
            "What the loaded models take, in all infer replicas",
            "pool",
            (
                (pool, sum(replica.memory_bytes for replica in overview.replicas))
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
