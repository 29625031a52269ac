"""Tracks the items of one request: which are unsent, sent or answered, and what each reply changes.

A request is split into items, one for each input. Sending an item to the stages is an attempt, and each
attempt has its own id. When an attempt is lost, because a process died or Redis forgot it, the gateway
replays the item under a new id. Only the last attempt counts, so each item gets exactly one answer.

A first attempt may carry a block of items. If a block is lost, or a stage refuses it, its items are sent
again singly.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec

from batchyard.broker.large_bodies import LARGE_BODY_BYTES
from batchyard.errors import ItemLost
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.chunks import ReorderBuffer
from batchyard.gateway.dispatch.payloads import build_payload
from batchyard.messages import Blame, Failure, Payload, Reply, ServedModel, Stage, block_id, read_chunk_id
from batchyard.policy.admission import Flow
from batchyard.policy.blocks import BlockPlanner
from batchyard.policy.poison import AttemptHistory, blame_for_each


class ItemTracker:
    """The items of one `InflightRequest`, each of which is identified by its position in the inputs.

    Everything runs on the gateway's event loop, and no method waits. The dispatcher passes each reply to
    `on_reply`, which records an answer, marks lost items as unsent again, or records the failure that ends
    the request. A stream is never replayed once its caller may have seen a chunk.
    """

    _planner: BlockPlanner
    """The planner of the revision that the attempts were sent to. `start_attempts` sets it."""

    def __init__(
        self, admitted: AdmittedRequest, flow: Flow, changed: asyncio.Event, *, may_replay: bool
    ) -> None:
        """The items are counted in the admission `flow`. `changed` is set whenever the request must act."""
        self._admitted, self._flow, self._changed, self._may_replay = admitted, flow, changed, may_replay
        self._admission, self._chunks = admitted.admission, admitted.chunks
        self._inputs, self._telemetry = admitted.request.inputs, admitted.telemetry

        self.unsent = list(range(len(self._inputs)))
        self.sent: dict[str, Sequence[int]] = {}
        """The positions of the items in each attempt that Redis has or is being sent, by its id."""
        self.answers: dict[int, Reply] = {}
        self.failure: tuple[int, Failure] | None = None
        """The position and the failure of the first item that failed."""
        self.awaiting_blame: dict[str, Sequence[int]] = {}
        """The lost attempts for which a supervisor may yet report a crash, in the same form as `sent`."""
        self.is_trial = False
        """Whether the request is a circuit breaker's trial, which is not replayed after a crash."""
        self.may_store = True
        """Whether large inputs travel in pieces. It turns false when a stage of release 0.1.0 fails one."""
        self._sent_whole: set[str] = set()
        """The attempts that were started while `may_store` was false."""

        self._may_form_blocks = len(self._inputs) > 1 and (admitted.request.is_packed or not self._has_media)
        """This turns false once an attempt has failed, so that what is sent again goes singly."""
        self._histories: dict[int, AttemptHistory] = defaultdict(AttemptHistory)
        self._streams: dict[str, ReorderBuffer] = {}
        """The chunks of the attempts that have turned out to be streams, by attempt id."""

    @property
    def unanswered_count(self) -> int:
        return len(self._inputs) - len(self.answers)

    @property
    def failed_at(self) -> int:
        """The position of the first item that failed, or 0 if none has."""
        return self.failure[0] if self.failure else 0

    @property
    def has_lost_any(self) -> bool:
        return bool(self._histories)

    @property
    def _has_media(self) -> bool:
        return any(isinstance(each, bytes) for each in self._inputs)

    def is_answered(self, position: int) -> bool:
        return position in self.answers

    def is_quarantined(self, position: int) -> bool:
        return position in self._histories and self._histories[position].is_quarantined

    def unsent_size(self) -> tuple[int, int]:
        """Return the number of unsent items, and the bytes of their inputs."""
        return len(self.unsent), sum(self._sizes(self.unsent))

    def audited_id(self, attempt: str) -> str:
        """Return the id that Redis must hold for an attempt to go on: its own, or its missing chunk's."""
        return self._streams[attempt].awaited_id if attempt in self._streams else attempt

    def start_attempts(
        self, model: ServedModel, planner: BlockPlanner, new_id: Callable[[], str]
    ) -> dict[str, Payload]:
        """Start a new attempt at each unsent item, and return the payloads by attempt id."""
        parameters = msgspec.json.encode(model.parameters | self._admitted.request.parameters)
        self._planner, payloads = planner, {}
        for positions in self._plan_attempts(model):
            attempt = block_id(new_id(), len(positions)) if positions[1:] else new_id()
            self.sent[attempt], history = positions, self._histories.get(positions[0])
            payloads[attempt] = build_payload(self._admitted, positions, parameters, model.timeout, history)
        self.unsent = []
        if not self.may_store:
            self._sent_whole.update(payloads)
        return payloads

    def reset(self) -> None:
        """Discard every answer, and mark every item as unsent. Withdraw the attempts first."""
        self._admission.adjust(self._flow, len(self.answers))
        self.unsent, self.answers, self.failure = list(range(len(self._inputs))), {}, None
        self._histories.clear()
        self._streams.clear()
        self._chunks.clear()

    def on_returned(self, attempt: str) -> None:
        """Mark an attempt's items as unsent again, because Redis did not accept it."""
        self.unsent += self.sent.pop(attempt)
        self._changed.set()

    def on_reply(self, reply: Reply) -> None:
        self._telemetry.work.add_reply(reply)
        if reply.item in self.awaiting_blame:
            self._on_late_blame(reply)
        elif reply.item not in self.sent or reply.chunks is not None or reply.item in self._streams:
            self._on_stream_reply(reply)
        else:
            self._finish_attempt(self._chunks.admit(reply))

    def _plan_attempts(self, model: ServedModel) -> list[Sequence[int]]:
        """Return the positions of the items in each attempt."""
        assert model.revision
        # Some items of a refused block run twice, which a user who turns replay off may not want.
        if not self._may_form_blocks or (model.is_custom and not self._may_replay):
            return [(position,) for position in self.unsent]
        runs = self._planner.plan(self._sizes(self.unsent), model.revision.max_batch, time.monotonic())
        return [self.unsent[run.start : run.stop] for run in runs]

    def _sizes(self, positions: Sequence[int]) -> list[int]:
        return [len(self._inputs[position]) for position in positions]

    def _on_stream_reply(self, reply: Reply) -> None:
        attempt, number = read_chunk_id(reply.item)
        if attempt not in self._streams:
            self._streams[attempt] = ReorderBuffer(attempt, self._chunks)
        if final := self._streams[attempt].add(number, reply):
            del self._streams[attempt]
            self._finish_attempt(final)

    def _finish_attempt(self, reply: Reply) -> None:
        positions, failure = self.sent.pop(reply.item), reply.failure
        if reply.timings and not self.failure and not self._chunks.has_started:
            self._telemetry.timings = reply.timings
        if failure is None:
            self._record_answers(positions, reply)
            if self.unanswered_count:
                return
        elif failure.code == ItemLost.code:
            self._replay(positions, reply, failure)
        elif len(positions) > 1 and reply.failed_at is None:
            self._planner.record_refusal(time.monotonic())
            self._resend(positions)
        elif self._is_unread_input(positions[0], reply):
            self.may_store = False
            self._resend(positions)
        else:
            self._fail(positions[reply.failed_at or 0], failure)
        self._changed.set()

    def _is_unread_input(self, position: int, reply: Reply) -> bool:
        """Return whether a failure is that of a stored input in preprocess of release 0.1.0."""
        is_stored = len(self._inputs[position]) > LARGE_BODY_BYTES and reply.item not in self._sent_whole
        return (
            is_stored and reply.failed_at is None and [t.stage for t in reply.timings] == [Stage.PREPROCESS]
        )

    def _record_answers(self, positions: Sequence[int], reply: Reply) -> None:
        now, waited = time.monotonic(), sum(each.wait for each in reply.timings) / 1000
        self.answers.update(zip(positions, reply.answers or [reply], strict=True))
        self._admission.record_answer(waited, now, len(positions))
        self._admission.adjust(self._flow, -len(positions))
        if self._may_form_blocks and reply.chunks is None:
            self._planner.record_answer(self._sizes(positions), reply.timings, now)
            if reply.short_turn:
                self._planner.record_short_turn(now)

    def _replay(self, positions: Sequence[int], reply: Reply, loss: Failure) -> None:
        """Mark the items of a lost attempt as unsent, or record the failure that ends the request."""
        if self._chunks.has_started:
            cut = ItemLost(f"the stream was cut, and is not begun again: {loss.message}")
            self._fail(positions[0], Failure.of(cut))
        elif not self._may_replay or (self.is_trial and reply.blame is not Blame.NONE):
            self._fail(positions[0], loss)
        else:
            if reply.blame is Blame.NONE:
                self.awaiting_blame[reply.item] = positions
            if self._record_loss(positions, loss, reply.blame):
                self._resend(positions)
                self._telemetry.replays += len(positions)

    def _on_late_blame(self, reply: Reply) -> None:
        """Count a crash against an attempt whose loss was noticed before the supervisor reported it."""
        if reply.failure and reply.blame is not Blame.NONE:
            self._record_loss(self.awaiting_blame.pop(reply.item), reply.failure, reply.blame, is_late=True)

    def _record_loss(
        self, positions: Sequence[int], loss: Failure, blame: Blame, *, is_late: bool = False
    ) -> bool:
        """Add a loss to each item's history. Return False if one has failed as a poison item."""
        for position in positions:
            history = self._histories[position]
            failure = history.record(loss.message, blame_for_each(blame, len(positions)), is_late=is_late)
            if failure and position not in self.answers:
                self._fail(position, failure)
                return False
        return True

    def _resend(self, positions: Sequence[int]) -> None:
        self.unsent += positions
        self._may_form_blocks = False

    def _fail(self, position: int, failure: Failure) -> None:
        self.failure = self.failure or (position, failure)
        self._changed.set()
