"""A histogram of latencies, which is plain numbers until Prometheus scrapes it."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from batchyard.telemetry.prometheus import SECONDS_BUCKETS

_BUCKET_LABELS = [*(str(float(bound)) for bound in SECONDS_BUCKETS), "+Inf"]


class LatencyHistogram:
    def __init__(self) -> None:
        self._counts = [0] * len(_BUCKET_LABELS)
        """The latencies that fell in each bucket, and not in a lower one."""
        self.seconds = 0.0
        """The sum of all the latencies."""

    def add(self, latencies: Sequence[float]) -> None:
        self.seconds += sum(latencies)
        for each in latencies:
            self._counts[bisect_left(SECONDS_BUCKETS, each)] += 1

    def buckets(self) -> list[tuple[str, float]]:
        """Return each bucket's upper bound and cumulative count."""
        return list(zip(_BUCKET_LABELS, accumulate(self._counts), strict=True))
