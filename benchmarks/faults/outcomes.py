"""What became of a request, whether or not it was answered."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from benchmarks.load import CheckedRequest

HOPS = "infer", "postprocess"
"""By the stage that the tensors go to."""


@dataclass(frozen=True, slots=True)
class Outcome:
    question: CheckedRequest
    due: float
    sent: float
    answered: float
    status: int
    """0 when no answer came. `body` then says why."""
    body: bytes
    timing: str = ""
    retry_after: str = ""

    @property
    def latency(self) -> float:
        """From when it was due, so that a late sender hides no delay."""
        return self.answered - self.due

    def answer(self) -> Any:
        try:
            return msgspec.json.decode(self.body)
        except msgspec.DecodeError:
            return None

    def is_right(self) -> bool:
        assert self.question.is_right
        try:
            return self.status == 200 and self.question.is_right(self.answer())
        except (TypeError, ValueError, LookupError):  # it has another shape
            return False

    def crossed_shared_memory(self, hop: str) -> bool:
        return bool(re.search(rf'\b{hop};[^"]*"[^"]*shared memory', self.timing))


def shared_memory_share(outcomes: Sequence[Outcome], hop: str) -> float:
    return sum(each.crossed_shared_memory(hop) for each in outcomes) / max(len(outcomes), 1)


def shared_memory_shares(outcomes: Sequence[Outcome]) -> str:
    return ", ".join(f"{shared_memory_share(outcomes, hop):.0%} to {hop}" for hop in HOPS)


def examples(outcomes: Iterable[Outcome]) -> str:
    """The commonest of them, to follow their count."""
    kinds = Counter(f"{each.status} {each.body[:160].decode(errors='replace')}" for each in outcomes)
    return "".join(f" [{count:,} x {kind}]" for kind, count in kinds.most_common(2))
