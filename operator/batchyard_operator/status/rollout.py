"""Turns the evidence about one model's candidate into `status.rollout` and into Events. It does no I/O."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from batchyard.messages import RolloutCounts, RolloutEvidence, RolloutPhase, RolloutProgress, ServedModel
from batchyard.registry.candidates import PendingUpdate
from batchyard.registry.progress import progress_of
from batchyard_operator.status.conditions import AWAITING_PROMOTION, REJECTED, Condition, reconciling, stalled

REFRESH_SECONDS = 3
"""The least time between two statuses that differ only in their counts."""


class RolloutEvent(NamedTuple):
    reason: str
    message: str
    is_warning: bool = False


class _Step(NamedTuple):
    """Where a candidate stands, apart from its counts."""

    id: str
    phase: RolloutPhase
    error: str | None


class RolloutReporter:
    """Holds the progress that a model's status shows, and announces each step of a rollout once.

    It starts from the stored status, so a new operator repeats no Event. It also keeps the last figures while
    Redis is away, and those of a rejection for as long as the rejection holds.
    """

    def __init__(self, update: PendingUpdate | None, progress: RolloutProgress | None) -> None:
        self.progress = progress
        self._step = _Step(update.id, update.phase, update.error) if update and progress else None
        self._entry: ServedModel | None = None
        self._counts: RolloutCounts | None = None
        self._refresh_at = 0.0
        self._live_figures = progress
        """What live traffic last showed. A manual promotion announces it after the evidence has gone."""
        self._has_asked_for_promotion = bool(progress and _awaits_promotion(progress))

    def observe(
        self, entry: ServedModel, evidence: Mapping[str, RolloutEvidence], now: float
    ) -> list[RolloutEvent]:
        """Bring `progress` up to date, and return the Events that are due. `evidence` is by candidate id."""
        candidate, before, self._entry = entry.candidate, self._entry, entry
        step = _Step(candidate.id, candidate.phase, entry.error) if candidate else None
        events: list[RolloutEvent] = []
        if step != self._step:
            if before and self._step and self._step.phase is RolloutPhase.TRAFFIC:
                last = evidence.get(self._step.id)
                self._live_figures = progress_of(before, last) if last else self.progress
            old, self.progress = self.progress, progress_of(entry, evidence.get(step.id) if step else None)
            self._step, self._refresh_at, self._has_asked_for_promotion = step, now + REFRESH_SECONDS, False
            events += self._announce_step(entry, old)
        elif step and step.phase is RolloutPhase.TRAFFIC and step.id in evidence:
            self._refresh(entry, evidence[step.id], now, is_edited=entry is not before)
        elif not step:
            self.progress = None
        if self.progress and _awaits_promotion(self.progress) and not self._has_asked_for_promotion:
            self._has_asked_for_promotion = True
            message = f"{traffic_condition(self.progress).message}. {_figures(self.progress)}"
            events.append(RolloutEvent(AWAITING_PROMOTION, message))
        return events

    def _refresh(self, entry: ServedModel, evidence: RolloutEvidence, now: float, *, is_edited: bool) -> None:
        """Take the new counts if they change the state, or if the status has shown the old ones for long."""
        is_due = is_edited or now >= self._refresh_at
        if not is_due and evidence.counts == self._counts:
            return
        self._counts, old, new = evidence.counts, self.progress, progress_of(entry, evidence)
        assert old and new
        if is_due or traffic_condition(old).reason != traffic_condition(new).reason:
            self._refresh_at = now + REFRESH_SECONDS
            self.progress = old if new == old else new

    def _announce_step(self, entry: ServedModel, old: RolloutProgress | None) -> Iterator[RolloutEvent]:
        if old and old.revision == entry.revision_name:
            live = self._live_figures
            figures = (
                f". {_figures(live)}" if live and live.requests and live.revision == old.revision else ""
            )
            yield RolloutEvent("Promoted", f"revision {old.revision} now serves{figures}")
        if (candidate := entry.candidate) is None:
            return
        if candidate.phase is RolloutPhase.REJECTED:
            yield RolloutEvent(REJECTED, rejected_condition(entry).message, is_warning=True)
        elif candidate.phase is RolloutPhase.TRAFFIC:
            policy = candidate.policy
            yield RolloutEvent(
                "RolloutStarted",
                f"testing revision {candidate.name} in {policy.mode} mode on {policy.percent:g}% of requests,"
                f" beside revision {entry.revision_name}",
            )


def rejected_condition(entry: ServedModel) -> Condition:
    name = entry.revision_name
    outcome = f"revision {name} serves on" if name else "nothing serves until the spec changes"
    return stalled(REJECTED, f"{entry.error}; {outcome}")


def traffic_condition(progress: RolloutProgress) -> Condition:
    """Return the condition of a model whose candidate is open to live traffic."""
    waiting = AWAITING_PROMOTION if _awaits_promotion(progress) else "AwaitingTraffic"
    reason = waiting if progress.state == "waiting" else "Testing"
    return reconciling(reason, f"revision {progress.revision}: {progress.message}")


def _awaits_promotion(progress: RolloutProgress) -> bool:
    return progress.state == "waiting" and not progress.error and progress.requests >= progress.min_requests


def _figures(progress: RolloutProgress) -> str:
    parts = [] if progress.agreement is None else [f"agreement {progress.agreement:.1%}"]
    parts.append(f"errors {progress.error_rate or 0:.1%} against {progress.serving_error_rate or 0:.1%}")
    if progress.p50_ms is not None and progress.serving_p50_ms is not None:
        parts.append(f"p50 {progress.p50_ms:g} ms against {progress.serving_p50_ms:g} ms")
        parts.append(f"p99 {progress.p99_ms:g} ms against {progress.serving_p99_ms:g} ms")
    return f"Over {progress.requests} requests in {progress.mode} mode: {', '.join(parts)}"
