"""The `examples` and the `rollout` of an `InferenceModel`: how an update is tested before it takes over."""

# pydantic copies each default, and ruff cannot see from here that `Spec` is one of its models.
# ruff: noqa: RUF012

from typing import Literal

from pydantic import ConfigDict, Field, JsonValue

from batchyard.resources.base import Object, Spec

MAX_EXAMPLES = 100


class ExampleSpec(Spec):
    model_config = ConfigDict(allow_inf_nan=False)  # JSON would turn them into null, which expects nothing.

    inputs: JsonValue
    """The inputs of a request to /models/NAME. Give a picture or a recording in base64."""
    parameters: Object = {}
    """The parameters of that request. They override the model's defaults."""
    expect: JsonValue = None
    """What the answer must match. Objects match on the keys given, lists on their first entries, and numbers
    within 0.01. Without it, any answer will do.
    """


class RolloutSpec(Spec):
    mode: Literal["immediate", "shadow", "canary"] = "immediate"
    """immediate cuts over once the examples pass. shadow first copies live requests to the new revision, and
    compares its answers. canary first lets it answer live requests.
    """
    percent: float = Field(10, ge=0, le=100)
    """The share of requests that are copied to the new revision, or answered by it. By default, 10."""
    min_requests: int = Field(100, ge=1, le=1_000_000_000)
    """How many requests the new revision must have had before any decision. By default, 100."""
    min_agreement: float = Field(0.95, ge=0, le=1)
    """In shadow mode, the share of compared answers that must agree. By default, 0.95."""
    max_error_rate: float = Field(0.01, ge=0, le=1)
    """By how much the new revision's error rate may exceed the serving revision's. By default, 0.01."""
    promote: Literal["auto", "manual"] = "auto"
    """With manual, a revision that has passed in shadow or canary mode waits until mode is immediate."""
