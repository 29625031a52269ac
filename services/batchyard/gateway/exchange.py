"""Items out and replies back, in groups: whatever has gathered while the last group travelled."""

import asyncio
import contextlib

from batchyard.broker.intake import Intake, Submission
from batchyard.logs import Trouble
from batchyard.messages import Reply

RECALL_SECONDS = 1


class Pending:
    """One request's replies as they come in. It is done when all have, or at the first failure."""

    def __init__(self, submission: Submission) -> None:
        self.submission = submission
        self.replies: dict[str, Reply] = {}
        self.done: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        """The reply that ended it. None: the registry had changed, and nothing was admitted."""

    def unanswered(self) -> list[str]:
        return [item for item in self.submission.items if item not in self.replies]


class Exchange:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._outbox: asyncio.Queue[Pending] = asyncio.Queue()
        self._awaited: dict[str, Pending] = {}
        self._sending = asyncio.Lock()

    async def run(self) -> None:
        await asyncio.gather(self._keep_sending(), self._keep_receiving())

    def send(self, submission: Submission) -> Pending:
        """Give the result to `forget` when its caller no longer waits."""
        pending = Pending(submission)
        self._awaited |= dict.fromkeys(submission.items, pending)
        self._outbox.put_nowait(pending)
        return pending

    async def recall(self, pending: Pending) -> None:
        """Returns when its items are either in Redis or never will be, so that they can be withdrawn."""
        pending.done.cancel()
        with contextlib.suppress(TimeoutError):  # then they expire
            async with asyncio.timeout(RECALL_SECONDS), self._sending:
                pass

    def forget(self, pending: Pending) -> None:
        pending.done.cancel()
        for item in pending.submission.items:
            del self._awaited[item]

    async def _keep_sending(self) -> None:
        while True:
            group = [await self._outbox.get()]
            group += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
            group = [pending for pending in group if not pending.done.done()]
            try:
                async with self._sending:
                    admitted = await self._intake.submit([pending.submission for pending in group])
            except Exception as error:
                for pending in group:
                    if not pending.done.done():
                        pending.done.set_exception(error)
                continue
            for pending, was_admitted in zip(group, admitted, strict=True):
                if not was_admitted and not pending.done.done():
                    pending.done.set_result(None)

    async def _keep_receiving(self) -> None:
        trouble = Trouble("reading replies")
        while True:
            with trouble:
                for reply in await self._intake.replies():
                    self._deliver(reply)
            if trouble.error:
                await asyncio.sleep(0.5)

    def _deliver(self, reply: Reply) -> None:
        pending = self._awaited.get(reply.item)
        if pending is None or pending.done.done():
            return
        pending.replies[reply.item] = reply
        if reply.failure or len(pending.replies) == len(pending.submission.items):
            pending.done.set_result(reply)
