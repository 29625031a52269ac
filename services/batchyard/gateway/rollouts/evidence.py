"""Counts what live traffic shows about one candidate, for the controller and for Prometheus."""

from typing import TypeVar

from batchyard.errors import (
    BatchyardError,
    BreakerOpen,
    BrokerUnavailable,
    CallerLeft,
    CandidateGone,
    DeadlineExceeded,
    ItemLost,
    Overloaded,
    QuotaExceeded,
    TooLarge,
    Unauthorized,
    UnknownModel,
)
from batchyard.gateway.telemetry.rollouts import RolloutMetrics
from batchyard.messages import RolloutCounts
from batchyard.messages.stats import latency_bucket

K = TypeVar("K")

_BLAMELESS_CODES = {
    each.code
    for each in (
        Overloaded,
        QuotaExceeded,
        BreakerOpen,
        BrokerUnavailable,
        ItemLost,
        CallerLeft,
        Unauthorized,
        UnknownModel,
    )
}


def failure_code(error: BaseException, *, has_streamed: bool = False) -> str | None:
    """Return the code with which a revision failed a request, or None if the error says nothing about it."""
    if not isinstance(error, BatchyardError):
        return BatchyardError.code if isinstance(error, Exception) else None
    # A stream that is too large was read too slowly. A request that timed out may never have had its turn.
    unclear = TooLarge if has_streamed else DeadlineExceeded
    if isinstance(error, CandidateGone) or error.code in _BLAMELESS_CODES or error.code == unclear.code:
        return None
    return error.code


class EvidenceCounter:
    """Gathers one candidate's `RolloutCounts` until they are taken for Redis.

    In every method, `failure` is a `failure_code`, or None for an answer, and `seconds` is an answer's
    latency, or None if it is not to be recorded.
    """

    def __init__(self, model: str, metrics: RolloutMetrics) -> None:
        self._model, self._metrics, self._counts = model, metrics, RolloutCounts()

    def take(self) -> RolloutCounts | None:
        """Return what has been counted since the last call, or None if nothing has."""
        counts, self._counts = self._counts, RolloutCounts()
        return None if counts == self._counts else counts

    def count_serving(self, failure: str | None, seconds: float | None = None) -> None:
        self._counts.serving_requests += 1
        self._counts.serving_errors += failure is not None
        if seconds is not None and not failure:
            _add_one(self._counts.serving_latencies, latency_bucket(seconds))
        self._metrics.count_request(self._model, "serving", failure or "ok", seconds)

    def count_candidate(
        self, failure: str | None, seconds: float | None = None, *, has_serving_failed: bool = False
    ) -> None:
        counts = self._counts
        if failure and has_serving_failed:
            counts.shared_errors += 1
        else:
            counts.requests += 1
            if failure:
                counts.errors += 1
                _add_one(counts.error_codes, failure)
            elif seconds is not None:
                _add_one(counts.latencies, latency_bucket(seconds))
        self._metrics.count_request(self._model, "candidate", failure or "ok", seconds)

    def count_comparison(self, compared: int, agreed: int) -> None:
        self._counts.compared += compared
        self._counts.agreed += agreed
        self._metrics.count_compared(self._model, compared, agreed)

    def count_dropped(self) -> None:
        self._counts.dropped += 1
        self._metrics.count_dropped(self._model)

    def count_crashes(self, count: int) -> None:
        self._counts.crashes += count


def _add_one(counts: dict[K, int], key: K) -> None:
    counts[key] = counts.get(key, 0) + 1
