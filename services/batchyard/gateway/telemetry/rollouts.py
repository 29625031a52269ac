"""The Prometheus metrics that compare a model's candidate with its serving revision."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Literal, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from batchyard.errors import ModelError
from batchyard.gateway.telemetry.histogram import LatencyHistogram

RevisionRole = Literal["serving", "candidate"]


class _RoleSeries:
    def __init__(self) -> None:
        self.outcomes, self.latencies = Counter({"ok": 0, ModelError.code: 0}), LatencyHistogram()


class _RolloutSeries:
    def __init__(self) -> None:
        self.roles = {role: _RoleSeries() for role in get_args(RevisionRole)}
        self.dropped = self.compared = self.agreed = 0


class RolloutMetrics:
    """Counts the traffic of shadow and canary rollouts. The event loop counts, and any thread may collect.

    A series is labelled with a revision's role and never with its name, so a model's next rollout adds to the
    same series. A model has none until its first rollout gets traffic.
    """

    def __init__(self) -> None:
        self._models = defaultdict[str, _RolloutSeries](_RolloutSeries)

    def count_request(
        self, model: str, role: RevisionRole, outcome: str, seconds: float | None = None
    ) -> None:
        """Count a request or a copy. `outcome` is "ok" or an error's code, and only an answer is timed."""
        series = self._models[model].roles[role]
        series.outcomes[outcome] += 1
        if outcome == "ok" and seconds is not None:
            series.latencies.add((seconds,))

    def count_dropped(self, model: str, copies: int = 1) -> None:
        self._models[model].dropped += copies

    def count_compared(self, model: str, compared: int, agreed: int) -> None:
        series = self._models[model]
        series.compared += compared
        series.agreed += agreed

    def retain_models(self, exists: Callable[[str], bool]) -> None:
        for model in [model for model in self._models if not exists(model)]:
            del self._models[model]

    def collect(self) -> Iterator[Metric]:
        requests = _counter("requests", "Requests and copies that ended during a rollout", "role", "outcome")
        seconds = HistogramMetricFamily(
            "batchyard_rollout_request_seconds", "How long their answers took", labels=["model", "role"]
        )
        dropped = _counter("dropped_copies", "Copies and canary requests that were not tested")
        compared = _counter("compared_answers", "Answers of the two revisions that were compared")
        agreed = _counter("agreed_answers", "Compared answers on which the two revisions agreed")
        for model, series in self._models.copy().items():
            for role, of_role in series.roles.items():
                for outcome, count in dict(of_role.outcomes).items():
                    requests.add_metric([model, role, outcome], count)
                seconds.add_metric([model, role], of_role.latencies.buckets(), of_role.latencies.seconds)
            dropped.add_metric([model], series.dropped)
            compared.add_metric([model], series.compared)
            agreed.add_metric([model], series.agreed)
        return iter((requests, seconds, dropped, compared, agreed))


def _counter(name: str, help: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"batchyard_rollout_{name}", help, labels=["model", *labels])
