"""Describes a rollout for users. The gateway, the operator and `batchyard serve` all show this one view."""

from typing import Literal

from batchyard.messages import RolloutCandidate, RolloutEvidence, RolloutPhase, RolloutProgress, ServedModel
from batchyard.messages.stats import percentile_ms
from batchyard.registry import promotion
from batchyard.registry.promotion import RolloutAction

IDLE_SECONDS = 10
"""A candidate that has had no request for this long is waiting for traffic."""


def progress_of(entry: ServedModel, evidence: RolloutEvidence | None) -> RolloutProgress | None:
    """Return the progress of a model's candidate, or None if it has none."""
    if (candidate := entry.candidate) is None:
        return None
    evidence = evidence or RolloutEvidence()
    state, message = _describe(candidate, evidence, entry.error)
    counts = evidence.counts
    return RolloutProgress(
        revision=candidate.name,
        state=state,
        mode=candidate.policy.mode,
        message=message,
        error=entry.error,
        requests=counts.requests,
        min_requests=candidate.policy.min_requests,
        dropped=counts.dropped,
        agreement=_rounded(promotion.agreement(counts)),
        error_rate=_rounded(promotion.error_rate(counts)),
        serving_error_rate=_rounded(promotion.serving_error_rate(counts)),
        p50_ms=percentile_ms(counts.latencies, 0.5),
        p99_ms=percentile_ms(counts.latencies, 0.99),
        serving_p50_ms=percentile_ms(counts.serving_latencies, 0.5),
        serving_p99_ms=percentile_ms(counts.serving_latencies, 0.99),
    )


def _describe(
    candidate: RolloutCandidate, evidence: RolloutEvidence, error: str | None
) -> tuple[Literal["testing", "waiting", "rejected"], str]:
    if candidate.phase is RolloutPhase.REJECTED:
        return "rejected", error or "rejected"
    if error:
        return "waiting", f"waiting for a load that works: {error}"
    if candidate.phase is RolloutPhase.LOADING:
        return "testing", "loading the new revision"
    if candidate.phase is RolloutPhase.EXAMPLES:
        return "testing", "waiting for a gateway to finish the examples"
    policy, counts = candidate.policy, evidence.counts
    if promotion.decide(policy, counts).action is RolloutAction.AWAIT_APPROVAL:
        return "waiting", (
            f"{policy.mode} mode, waiting for manual promotion: it has passed with {counts.requests}"
            " requests, so set rollout.mode to immediate"
        )
    so_far = f"{counts.requests} of {policy.min_requests} requests"
    if counts.dropped:
        so_far += f", {counts.dropped} dropped"
    if evidence.idle_seconds >= IDLE_SECONDS:
        return "waiting", f"{policy.mode} mode, waiting for traffic: {so_far}"
    return "testing", f"{policy.mode} mode at {policy.percent:g}%, waiting for more traffic: {so_far}"


def _rounded(share: float | None) -> float | None:
    return None if share is None else round(share, 4)
