"""A batch that takes many steps: a stream, or a long job that lets other models in between its parts."""

import logging
import time
import zlib
from collections import deque
from collections.abc import Callable, Generator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import replace

from batchyard.authoring import Item
from batchyard.broker.stage_client import ForwardedItem
from batchyard.errors import AUTHOR_ERRORS, ItemLost
from batchyard.messages import Blame, Failure, Reply
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.models import memory
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tasks.checked_model import CheckedModel
from batchyard.telemetry import logs
from batchyard.tensors.arrays import Tensors, pack

log = logging.getLogger(__name__)

_DIVERGED = Failure.of(ItemLost("its batch failed, and run again alone it gave other chunks than were sent"))


@dataclass
class Step:
    """What one step has given."""

    chunks: list[ForwardedItem] = field(default_factory=list)
    ends: list[Outcome] = field(default_factory=list)


@dataclass
class _Tally:
    count: int = 0
    checksum: int = 0

    def add(self, tensors: Tensors) -> None:
        self.count += 1
        for piece in pack(tensors)[1]:
            self.checksum = zlib.crc32(piece, self.checksum)


@dataclass
class _Member:
    job: Job
    item: Item
    sent: _Tally = field(default_factory=_Tally)
    repeated: _Tally | None = None
    """While it is being run again: the chunks so far, which its caller already has."""
    is_over: bool = False


class _Call:
    """One call of `predict`, on a thread of its own.

    A generator keeps `torch.inference_mode()` and its like open between steps, and those are a thread's.
    """

    def __init__(self, model: CheckedModel, members: list[_Member]) -> None:
        self.members, self.started = members, time.perf_counter()
        self._steps: Generator[Sequence[object]] = model.steps([each.item for each in members])
        self.has_begun = False
        self._thread = ThreadPoolExecutor(1, "stream")

    @property
    def live(self) -> list[_Member]:
        return [each for each in self.members if not each.is_over]

    def advance(self) -> Sequence[object] | None:
        self.has_begun = True
        return self._thread.submit(next, self._steps, None).result()

    def close(self) -> None:
        try:
            self._thread.submit(self._steps.close).result()
        finally:
            self._thread.shutdown()


class Run:
    """It starts as one call. If that raises, each item gets a call of its own.

    These take turns, unless memory ran out: together they would hold as much as the batch did.
    """

    def __init__(
        self,
        model: CheckedModel,
        logbook: ActivityRecorder,
        batch: Sequence[tuple[Job, Item]],
        refused: list[Outcome],
        relieve: Callable[[int], bool],
    ) -> None:
        """`relieve` hears the length of a batch that ran out of memory, and says whether to try again."""
        self._relieve, self._is_cramped = relieve, False
        self._model, self._logbook, self._step = model, logbook, Step(ends=refused)
        self._members = [_Member(job, item) for job, item in batch]
        self._calls = deque([_Call(model, self._members)] if batch else [])
        for job, _ in batch:
            job.linger()

    @property
    def items(self) -> list[str]:
        """Those that have not ended."""
        return [each.job.item for each in self._members if not each.is_over]

    @property
    def is_over(self) -> bool:
        return not self._calls

    def drop(self, items: Set[str]) -> None:
        """No one waits for these any more."""
        for member in self._members:
            if member.job.item in items:
                member.is_over = member.item.ended = True

    def step(self) -> Step:
        if self._calls:
            call = self._calls.popleft()
            if call.live and self._advance(call) and call.live:
                self._calls.insert(0 if self._is_cramped else len(self._calls), call)
            else:
                self._close(call)
        step, self._step = self._step, Step()
        return step

    def close(self) -> None:
        while self._calls:
            self._close(self._calls.pop())

    def _advance(self, call: _Call) -> bool:
        """False when the call has ended."""
        try:
            with self._logbook.calling([each.job for each in call.members], goes_on=call.has_begun):
                entries = call.advance()
        except AUTHOR_ERRORS as error:
            self._split(call, error)
            return False
        for at, member in enumerate(call.members):
            if not member.is_over and entries is not None and entries[at] is not None:
                self._take(member, entries[at], call)
            if not member.is_over and (entries is None or member.item.ended):
                self._end(member)
        return entries is not None

    def _take(self, member: _Member, entry: object, call: _Call) -> None:
        job, pace = member.job, (time.perf_counter() - call.started, len(call.members))
        try:
            tensors = self._model.outputs(entry)
            if not self._model.streaming:
                self._finish(member, job.forward(tensors, *pace))
            elif member.repeated is None:
                self._step.chunks.append(job.chunk(member.sent.count, tensors, *pace))
                member.sent.add(tensors)
            else:
                self._repeat(member, member.repeated, tensors)
        except AUTHOR_ERRORS as error:
            self._finish(member, job.fail(error))

    def _repeat(self, member: _Member, repeated: _Tally, tensors: Tensors) -> None:
        repeated.add(tensors)
        if repeated == member.sent:
            member.repeated = None
        elif repeated.count == member.sent.count:
            self._end(member)

    def _split(self, call: _Call, error: BaseException) -> None:
        is_relieved = memory.is_out_of_memory(error) and self._relieve(len(call.members))
        self._is_cramped |= memory.is_out_of_memory(error)
        if len(call.members) == 1 and not is_relieved:
            return self._finish(call.members[0], call.members[0].job.fail(error))
        log.warning("a stream's batch is run again singly", exc_info=error, extra=logs.QUOTES_INPUT)
        for member in call.live:
            member.item = Item(member.item, member.job.parameters())
            member.repeated = _Tally() if member.sent.count else None
            self._calls.append(_Call(self._model, [member]))
        return None

    def _end(self, member: _Member) -> None:
        reply = Reply(member.job.item)
        self._finish(
            member, replace(reply, failure=_DIVERGED, blame=Blame.SUSPECT) if member.repeated else reply
        )

    def _finish(self, member: _Member, outcome: Outcome) -> None:
        member.is_over = member.item.ended = True
        if self._model.streaming and isinstance(outcome, Reply):
            outcome = replace(outcome, chunks=member.sent.count)
        self._step.ends.append(outcome)

    def _close(self, call: _Call) -> None:
        try:
            with self._logbook.calling([each.job for each in call.members], goes_on=True):
                call.close()
        except AUTHOR_ERRORS:
            log.exception("predict raised as its stream was closed", extra=logs.QUOTES_INPUT)
