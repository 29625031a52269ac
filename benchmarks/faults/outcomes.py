"""Records what happened to each request, whether or not it was answered."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from benchmarks.load import CheckedRequest

HOPS = "infer", "postprocess"
"""The two transfers of tensors, each named after the stage that receives them."""


@dataclass(frozen=True, slots=True)
class Outcome:
    request: CheckedRequest
    due: float
    sent: float
    answered: float
    status: int
    """The HTTP status, or 0 if no response came, in which case `body` says why."""
    body: bytes
    timing: str = ""
    retry_after: str = ""

    @property
    def latency(self) -> float:
        """The time since the request was due, so that a late sender cannot hide a delay."""
        return self.answered - self.due

    def answer(self) -> Any:
        try:
            return msgspec.json.decode(self.body)
        except msgspec.DecodeError:
            return None

    def is_right(self) -> bool:
        assert self.request.is_right
        try:
            return self.status == 200 and self.request.is_right(self.answer())
        except (TypeError, ValueError, LookupError):  # The answer has the wrong shape.
            return False

    def crossed_shared_memory(self, hop: str) -> bool:
        return bool(re.search(rf'\b{hop};[^"]*"[^"]*shared memory', self.timing))


def shared_memory_share(outcomes: Sequence[Outcome], hop: str) -> float:
    return sum(each.crossed_shared_memory(hop) for each in outcomes) / max(len(outcomes), 1)


def shared_memory_shares(outcomes: Sequence[Outcome]) -> str:
    return ", ".join(f"{shared_memory_share(outcomes, hop):.0%} to {hop}" for hop in HOPS)


def examples(outcomes: Iterable[Outcome]) -> str:
    """Describe the two most common responses, in a form that can follow their count in a report."""
    kinds = Counter(f"{each.status} {each.body[:160].decode(errors='replace')}" for each in outcomes)
    return "".join(f" [{count:,} x {kind}]" for kind, count in kinds.most_common(2))
