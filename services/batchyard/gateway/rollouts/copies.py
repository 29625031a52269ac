"""Keeps what a shadow copy needs of a live request that has ended, and compares the candidate's answers."""

import asyncio
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from batchyard.gateway.budget import ITEM_BYTES
from batchyard.gateway.dispatch.chunks import StreamBuffer
from batchyard.gateway.dispatch.inflight import InflightRequest
from batchyard.gateway.requests import InferenceRequest, InferenceResult, RequestOptions
from batchyard.messages import Priority, ServedModel
from batchyard.policy.shadow_pacing import MAX_COPY_INPUTS, work_seconds
from batchyard.tasks.answer_comparison import count_agreeing

MAX_TRANSCRIPT_BYTES = 2**16
"""The chunks of a longer stream are not kept, so only its errors count."""
MAX_COMPARED_BYTES = 4 * 2**20
"""Only as many of a copy's answers are compared as fit in this, for each revision."""
INLINE_BYTES = 2**15
"""Up to this many bytes of answers are compared on the event loop."""

_thread = ThreadPoolExecutor(1, "comparison")


@dataclass(frozen=True)
class ShadowCopy:
    """A live request, or a part of a long list, and how the serving revision dealt with it."""

    model: ServedModel
    request: InferenceRequest
    options: RequestOptions
    serving_answers: list[bytes]
    """The answers to the leading inputs, as far as they are to be compared."""
    serving_failure: str | None
    serving_latency: float | None
    """This is None for a part of a list, whose time could not be compared with the copy's."""
    serving_work: float
    """The seconds for which the pool worked on these inputs, counting the batch that they shared in full."""

    @property
    def nbytes(self) -> int:
        return self.request.nbytes + sum(map(len, self.serving_answers))

    async def compare(self, result: InferenceResult) -> tuple[int, int]:
        """Return how many of the candidate's answers were compared, and how many of those agreed."""
        if not self.serving_answers:
            return 0, 0
        ours = _leading([reply.answer for reply in result.replies[: len(self.serving_answers)]])
        if not ours:  # An answer that has outgrown the limit disagrees with one that is far within it.
            return int(2 * len(self.serving_answers[0]) < MAX_COMPARED_BYTES), 0
        theirs = self.serving_answers[: len(ours)]
        task = None if self.model.is_custom else self.model.task
        count = partial(count_agreeing, task, theirs, ours, is_packed=self.request.is_packed)
        if sum(map(len, ours + theirs)) <= INLINE_BYTES:
            return len(ours), count()
        return len(ours), await asyncio.get_running_loop().run_in_executor(_thread, count)


def copy_of(live: InflightRequest, outcome: InferenceResult | str, latency: float) -> ShadowCopy:
    """Copy a request that has ended. `outcome` is its result, or the code of its failure."""
    admitted = live.admitted
    request, model, telemetry = admitted.request, admitted.model, admitted.telemetry
    assert model.candidate
    count = len(request.inputs)
    last_start = max(count - MAX_COPY_INPUTS, 0)
    has_failed = isinstance(outcome, str)
    start = min(live.items.failed_at, last_start) if has_failed else random.randint(0, last_start)
    part = slice(start, start + MAX_COPY_INPUTS)
    if last_start:
        # A `Raw` is a view, which would keep the whole body in memory.
        inputs = [each.copy() if isinstance(each, msgspec.Raw) else each for each in request.inputs[part]]
        request_rest = max(request.nbytes - sum(map(len, request.inputs)) - count * ITEM_BYTES, 0)
        nbytes = request_rest + sum(map(len, inputs)) + len(inputs) * ITEM_BYTES
        request = replace(request, inputs=inputs, nbytes=nbytes)
    # In the serving revision's own queues, a lower priority would never get a turn under full load.
    shares_queues = model.candidate.revision == model.revision
    work = work_seconds(telemetry.timings, telemetry.work.device_seconds, count) * len(request.inputs) / count
    return ShadowCopy(
        model,
        request,
        RequestOptions(admitted.options.priority if shares_queues else Priority.LOW),
        [] if isinstance(outcome, str) else _leading(_answers(live, outcome, part)),
        outcome if isinstance(outcome, str) else None,
        None if last_start else latency,
        max(work, sum(each.work for each in telemetry.timings) / 1000),
    )


def _answers(live: InflightRequest, result: InferenceResult, part: slice) -> list[bytes]:
    """Return the answers as a copy gets them, which for a stream is one list of its chunks."""
    chunks = live.admitted.chunks
    if isinstance(chunks, StreamBuffer) and chunks.has_started:
        return [] if chunks.transcript is None else [b"[%b]" % b",".join(chunks.transcript)]
    return [reply.answer for reply in result.replies[part]]


def _leading(answers: Sequence[bytes]) -> list[bytes]:
    room = MAX_COMPARED_BYTES
    return [each for each in answers if (room := room - len(each)) >= 0]
