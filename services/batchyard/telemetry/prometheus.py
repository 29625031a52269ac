"""The Prometheus code that the gateway and the stages share.

prometheus_client's Histogram takes one observation for each call, which would cost a model that does nothing
a tenth of its rate. `BulkHistogram` takes a whole batch. It keeps its numbers in an ordinary Counter, which
also works in the stages' memory-mapped files, and a scrape converts that counter into a histogram.
"""

import collections
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, Counter, Metric, disable_created_metrics, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120)
"""The buckets of every histogram of durations."""

BUCKET_SUFFIX = "_by_bucket"
"""The end of the name of a counter that stores a histogram. No scrape shows such a counter."""

disable_created_metrics()  # type: ignore[no-untyped-call]


class LabelledCounter(Protocol):
    def labels(self, *values: Any) -> Any: ...


class HistogramSeries:
    """A `BulkHistogram` for one set of label values. Any thread may call it."""

    def __init__(self, counter: LabelledCounter, labels: Sequence[str], bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._sum = counter.labels(*labels, "sum")
        self._buckets = [counter.labels(*labels, bound) for bound in (*map(float, bounds), "+Inf")]

    def observe_all(self, amounts: Sequence[float]) -> None:
        """Record the amounts, with one write for each bucket that they fall in."""
        self._sum.inc(max(sum(amounts), 0))  # A clock that is set back can give a negative duration.
        for index, count in collections.Counter([bisect_left(self._bounds, a) for a in amounts]).items():
            self._buckets[index].inc(count)


class BulkHistogram:
    """A labelled histogram that records many observations in one call."""

    def __init__(
        self,
        name: str,
        help: str,
        labels: Sequence[str],
        *,
        registry: CollectorRegistry,
        buckets: Sequence[float],
    ) -> None:
        self._counter = Counter(name + BUCKET_SUFFIX, help, [*labels, "bucket"], registry=None)
        self._bounds = buckets
        self._series: dict[tuple[str, ...], HistogramSeries] = {}
        registry.register(self)

    def labels(self, *values: str) -> HistogramSeries:
        """Return the series with these label values. A new series is exported with counts of zero."""
        if values not in self._series:
            self._series[values] = HistogramSeries(self._counter, values, self._bounds)
        return self._series[values]

    def collect(self) -> Iterator[Metric]:
        return map(_as_histogram, self._counter.collect())


class _StageCollector:
    """Reads the files in which the stage processes count."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Metric]:
        for metric in self._merge_files():
            yield _as_histogram(metric) if metric.name.endswith(BUCKET_SUFFIX) else metric

    def _merge_files(self) -> Iterable[Metric]:
        """Sum the files, and skip those of a pool that is being deleted.

        A file that is deleted just before it is opened makes the sum start again. The folder is listed only
        once, so every new start has one file fewer, and the loop ends.
        """
        files: list[Path] = []
        with suppress(FileNotFoundError):  # A supervisor deletes its whole folder as it exits.
            files = list(self._folder.glob("*_*.db"))
        while True:
            with suppress(FileNotFoundError):
                remaining = (str(file) for file in files if file.exists())
                merged: Iterable[Metric] = MultiProcessCollector.merge(remaining)  # type: ignore[no-untyped-call]
                return merged


def render_stage_metrics(folder: Path | None) -> bytes:
    """Return, in Prometheus's text format, the sum of what live and dead stages have counted in a folder."""
    return generate_latest(_StageCollector(folder)) if folder else b""


def _as_histogram(counter: Metric) -> Metric:
    """Convert the counter of a `BulkHistogram` into a histogram, whose buckets are cumulative."""
    series = collections.defaultdict[tuple[tuple[str, str], ...], dict[str, float]](dict)
    for sample in counter.samples:
        if sample.name.endswith("_total"):
            others = tuple(pair for pair in sample.labels.items() if pair[0] != "bucket")
            series[others][sample.labels["bucket"]] = sample.value
    name = counter.name.removesuffix(BUCKET_SUFFIX)
    histogram = Metric(name, counter.documentation, "histogram")
    for pairs, values in series.items():
        labels, total, count = dict(pairs), values.pop("sum", 0), 0.0
        for bound in sorted(values, key=float):
            count += values[bound]
            histogram.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
        histogram.add_sample(f"{name}_count", labels, count)
        histogram.add_sample(f"{name}_sum", labels, total)
    return histogram
