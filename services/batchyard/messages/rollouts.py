"""What the controller and the gateways tell each other about an update that is being tested.

The controller, which is the operator or `batchyard serve`, publishes the update in the registry as a model's
*candidate*. The gateways send it requests, and keep the *evidence* in Redis. The controller reads that, and
promotes or rejects the candidate.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, field

RolloutMode = Literal["immediate", "shadow", "canary"]


class RolloutPhase(StrEnum):
    """How far a candidate has got. It passes through the first three in order, and may skip any."""

    LOADING = "loading"
    EXAMPLES = "examples"
    """One gateway runs the declared examples, and a built-in task's sample."""
    TRAFFIC = "traffic"
    """Every gateway copies or sends a share of the live requests to the candidate."""
    REJECTED = "rejected"


class Example(Struct, frozen=True, omit_defaults=True):
    """A request that a candidate must answer."""

    inputs: Any
    parameters: dict[str, Any] = field(default_factory=dict)
    expect: Any = None
    """What the answer must match, or None if any answer will do."""


class RolloutPolicy(Struct, frozen=True, omit_defaults=True):
    """The `rollout` of a model's spec, which describes each field."""

    mode: RolloutMode = "immediate"
    percent: float = 10
    min_requests: int = 100
    min_agreement: float = 0.95
    max_error_rate: float = 0.01
    promote: Literal["auto", "manual"] = "auto"


class RolloutCounts(Struct):
    """What live traffic has shown about a candidate. It holds no input and no answer.

    A request *fails* when a stage gives it an error, with any status. One that was refused for lack of room,
    or whose caller left, counts in no field but `dropped`.
    """

    requests: int = 0
    """The requests that the candidate answered, or failed alone."""
    errors: int = 0
    """The requests that the candidate failed and the serving revision answered."""
    shared_errors: int = 0
    """The requests that both revisions failed. Their inputs are taken to be at fault."""
    crashes: int = 0
    """How often the candidate has crashed a stage process. A hang counts as `promotion.MAX_CRASHES`."""
    compared: int = 0
    """The answers that were compared in shadow mode. A list has one for each input."""
    agreed: int = 0
    dropped: int = 0
    """The copies, or a canary's requests, that the candidate missed through no fault of its own."""
    serving_requests: int = 0
    """The serving revision's requests: those that were copied, or those that the canary did not get."""
    serving_errors: int = 0
    """How many of those it failed."""
    error_codes: dict[str, int] = field(default_factory=dict)
    """`errors` by their code. The messages are not kept, since they may quote an input."""
    latencies: dict[int, int] = field(default_factory=dict)
    """A histogram of the candidate's answers, by `latency_bucket`."""
    serving_latencies: dict[int, int] = field(default_factory=dict)


class RolloutEvidence(Struct, frozen=True):
    """Everything that Redis holds about a candidate."""

    counts: RolloutCounts = field(default_factory=RolloutCounts)
    has_run_examples: bool = False
    example_failure: str | None = None
    """The example that failed, what was expected and what came."""
    idle_seconds: float = 0
    """How long ago the evidence last changed."""


@dataclass(frozen=True)
class RolloutProgress:
    """A rollout as users see it, in `GET /models`, `/status` and a resource's status."""

    revision: str
    """The candidate's name, as the header `Batchyard-Revision` gives it."""
    state: Literal["testing", "waiting", "rejected"]
    mode: RolloutMode
    message: str
    """What the rollout is doing or waiting for, or why it was rejected."""
    error: str | None
    """Why the candidate was rejected, or cannot be loaded."""
    requests: int
    min_requests: int
    dropped: int
    agreement: float | None
    error_rate: float | None
    serving_error_rate: float | None
    p50_ms: float | None
    p99_ms: float | None
    serving_p50_ms: float | None
    serving_p99_ms: float | None
