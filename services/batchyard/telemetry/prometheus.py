"""What the roles' Prometheus metrics have in common."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120)
"""The buckets of every time."""

disable_created_metrics()  # type: ignore[no-untyped-call]


class BulkHistogram(Histogram):
    """To observe each item by itself would cost a model that does nothing a tenth of its rate."""

    def observe_all(self, amounts: Sequence[float]) -> None:
        bounds = self._upper_bounds
        self._sum.inc(sum(amounts))
        for bucket, count in Counter([bisect_left(bounds, each) for each in amounts]).items():
            self._buckets[bucket].inc(count)


def render_stage_metrics(folder: Path | None) -> bytes:
    """The sum of what all stage processes, alive or dead, have counted in that folder."""
    registry = CollectorRegistry()
    if folder and folder.is_dir():
        MultiProcessCollector(registry, str(folder))  # type: ignore[no-untyped-call]
    return generate_latest(registry)
