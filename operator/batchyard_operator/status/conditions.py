"""The conditions that a resource can be in, and the ones that several modules share."""

from dataclasses import dataclass
from enum import StrEnum

from batchyard.messages import Revision

DEGRADED = "Degraded"
"""The reason of a Ready resource that has fewer pods than it should."""
KEY_CUT_OFF = "KeyCutOff"
"""The reason of a Ready model whose circuit breaker is open for some API keys."""
SOURCE_FAILED = "SourceFailed"
LOAD_FAILED = "LoadFailed"
REJECTED = "Rejected"
RUNNING_EXAMPLES = "RunningExamples"
AWAITING_PROMOTION = "AwaitingPromotion"


class ConditionType(StrEnum):
    READY = "Ready"
    """The latest spec is served."""
    RECONCILING = "Reconciling"
    """The latest spec is not served yet, and nothing is wrong. A rollout may be waiting for its owner."""
    STALLED = "Stalled"
    """Something is wrong that waiting is unlikely to fix. An earlier revision may still be serving."""


@dataclass(frozen=True)
class Condition:
    """The one condition of a resource that is True."""

    type: ConditionType
    reason: str
    message: str

    @property
    def is_stalled(self) -> bool:
        return self.type is ConditionType.STALLED

    @property
    def is_warning(self) -> bool:
        return self.is_stalled or self.reason in (DEGRADED, KEY_CUT_OFF, "Unschedulable")


def ready(reason: str, message: str) -> Condition:
    return Condition(ConditionType.READY, reason, message)


def reconciling(reason: str, message: str) -> Condition:
    return Condition(ConditionType.RECONCILING, reason, message)


def stalled(reason: str, message: str) -> Condition:
    return Condition(ConditionType.STALLED, reason, message)


def pool_stalled(cause: Condition) -> Condition:
    """Return the condition of a model whose shared pool is held up by `cause`, which may yet pass."""
    if not cause.is_stalled:
        return reconciling(cause.reason, f"its pool is starting: {cause.message}")
    return stalled("PoolStalled", f"its pool is stalled: {cause.message}")


APPLYING = reconciling("Starting", "the Deployments are being applied")
ASLEEP = ready("Asleep", "scaled to zero")


def revision_label(revision: Revision) -> str:
    """Name a revision for users: by its commit if all of it comes from the hub, and else by its id."""
    is_from_hub = revision.source.startswith("hf://") and revision.sources == [revision.source]
    return revision.source.partition("@")[2] if is_from_hub else revision.id
