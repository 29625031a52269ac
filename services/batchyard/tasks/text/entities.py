"""Gathers scored tokens into words, and words into entities."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from numpy.typing import NDArray

from batchyard.tasks.base.labels import Labels

STRATEGIES = ("none", "simple", "first", "average", "max")


class Token(NamedTuple):
    position: int
    piece: str
    start: int
    end: int
    continues: bool
    """It is part of the same word as the token before."""


@dataclass(frozen=True)
class Entity:
    label: str
    score: float
    pieces: list[str]
    start: int
    end: int
    index: int
    """Its first token's."""

    @property
    def place(self) -> dict[str, Any]:
        return {"score": self.score, "start": self.start, "end": self.end}


def find(tokens: Sequence[Token], scores: NDArray[Any], labels: Labels, strategy: str) -> list[Entity]:
    """`scores` has a row for each position. Under `none` and `simple`, each token is judged on its own."""
    words: list[list[Token]] = []
    for token in tokens:
        if words and token.continues and strategy not in ("none", "simple"):
            words[-1].append(token)
        else:
            words.append([token])
    judged = [_judge(word, scores[[each.position for each in word]], labels, strategy) for word in words]
    return judged if strategy == "none" else _joined(judged)


def without_overlaps(found: Iterable[Entity]) -> list[Entity]:
    """Of two that windows found in one place, the longer stays, or else the surer."""
    kept: list[Entity] = []
    for entity in sorted(found, key=lambda each: each.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept


def _judge(word: Sequence[Token], scores: NDArray[Any], labels: Labels, strategy: str) -> Entity:
    """One label for a word, from its tokens' `scores`."""
    if strategy == "average":
        row = scores.mean(0)
    elif strategy == "max":
        row = scores[scores.max(1).argmax()]
    else:
        row = scores[0]
    pieces, first = [token.piece for token in word], word[0]
    return Entity(labels[row.argmax()], float(row.max()), pieces, first.start, word[-1].end, first.position)


def _joined(words: Iterable[Entity]) -> list[Entity]:
    """A word continues an entity of its kind, unless its label says that it begins one."""
    runs: list[list[Entity]] = []
    for word in words:
        bare = replace(word, label=word.label[2:]) if word.label.startswith(("B-", "I-")) else word
        if runs and runs[-1][-1].label == bare.label and not word.label.startswith("B-"):
            runs[-1].append(bare)
        else:
            runs.append([bare])
    return [
        replace(
            run[0],
            score=fmean(word.score for word in run),
            pieces=[piece for word in run for piece in word.pieces],
            end=run[-1].end,
        )
        for run in runs
    ]
