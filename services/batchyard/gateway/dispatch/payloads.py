"""Builds the payload that carries one attempt's inputs to the stages."""

from collections.abc import Sequence
from typing import cast

import msgspec

from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.messages import Block, Payload
from batchyard.policy.poison import AttemptHistory

MAX_TRACED_ITEMS = 16
"""Only the first items of a list are traced, because each item makes six spans."""


def build_payload(
    admitted: AdmittedRequest,
    positions: Sequence[int],
    parameters: bytes,
    timeout: float,
    history: AttemptHistory | None,
) -> Payload:
    """Return the payload of one item or a block. `timeout` is the model's, and `history` the first item's."""
    inputs, first = admitted.request.inputs, positions[0]
    payload = Payload(parameters, timeout=timeout, packed=admitted.request.is_packed)
    payload.max_answer_bytes = admitted.chunks.reservation.max_answer_bytes
    payload.request = admitted.telemetry.request_id
    payload.trace = admitted.telemetry.traceparent if first < MAX_TRACED_ITEMS else None
    if len(positions) > 1:
        payload.parameters = b""
        payload.block = Block(parameters, [_uncopied(inputs[at]) for at in positions])
    elif isinstance(each := inputs[first], bytes):
        payload.media = each
    else:
        payload.json = _uncopied(each)
    if history:
        payload.alone, payload.inline = history.is_quarantined, history.avoids_shm
    return payload


def _uncopied(each: msgspec.Raw | bytes) -> bytes:
    """Return a view of an input, which is encoded exactly as its bytes would be."""
    return cast(bytes, memoryview(each))
