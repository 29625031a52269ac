"""Decides from a candidate's counts whether to promote it, keep waiting, or reject it.

The decision depends on nothing but the policy and the counts. If Redis loses the counts, they start again
from zero, so a loss can only delay a promotion.
"""

from enum import Enum, auto
from typing import NamedTuple

from batchyard.messages import RolloutCounts, RolloutPolicy

MAX_CRASHES = 3
"""This many crashes reject a candidate even before `minRequests`, because each one stalls its whole pool.

A hang stalls it for far longer, so one hang counts as this many crashes.
"""
_ROUNDING = 1e-9


class RolloutAction(Enum):
    PROMOTE = auto()
    AWAIT_REQUESTS = auto()
    AWAIT_APPROVAL = auto()
    REJECT = auto()


class RolloutDecision(NamedTuple):
    action: RolloutAction
    rejection: str | None = None


def decide(policy: RolloutPolicy, counts: RolloutCounts) -> RolloutDecision:
    if counts.crashes >= MAX_CRASHES:
        return RolloutDecision(RolloutAction.REJECT, "it hung a process, or crashed one several times")
    if counts.requests < policy.min_requests:
        return RolloutDecision(RolloutAction.AWAIT_REQUESTS)
    if rejection := _too_many_errors(policy, counts) or _too_little_agreement(policy, counts):
        return RolloutDecision(RolloutAction.REJECT, rejection)
    is_manual = policy.promote == "manual"
    return RolloutDecision(RolloutAction.AWAIT_APPROVAL if is_manual else RolloutAction.PROMOTE)


def agreement(counts: RolloutCounts) -> float | None:
    return counts.agreed / counts.compared if counts.compared else None


def error_rate(counts: RolloutCounts) -> float | None:
    """Return the share of the candidate's requests that it failed, including those that both failed."""
    total = counts.requests + counts.shared_errors
    return (counts.errors + counts.shared_errors) / total if total else None


def serving_error_rate(counts: RolloutCounts) -> float | None:
    return counts.serving_errors / counts.serving_requests if counts.serving_requests else None


def _too_many_errors(policy: RolloutPolicy, counts: RolloutCounts) -> str | None:
    ours, theirs = error_rate(counts) or 0, serving_error_rate(counts) or 0
    # A canary may get more of the bad inputs by chance. The serving revision failed those too.
    theirs = max(theirs, counts.shared_errors / (counts.requests + counts.shared_errors))
    if ours - theirs <= policy.max_error_rate + _ROUNDING:
        return None
    codes = ", ".join(f"{count} {code}" for code, count in sorted(counts.error_codes.items()))
    return (
        f"it failed {ours:.1%} of {counts.requests + counts.shared_errors} requests"
        f"{f' ({codes})' if codes else ''}, and the serving revision {theirs:.1%};"
        f" maxErrorRate is {policy.max_error_rate:g}"
    )


def _too_little_agreement(policy: RolloutPolicy, counts: RolloutCounts) -> str | None:
    share = agreement(counts)
    if share is None or share >= policy.min_agreement - _ROUNDING:
        return None
    return (
        f"{counts.agreed} of its {counts.compared} answers ({share:.1%}) agreed with the serving revision's;"
        f" minAgreement is {policy.min_agreement:g}"
    )
