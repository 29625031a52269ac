"""Groups scored tokens into words, and words into entities, for `token-classification`."""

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
    """Whether it is part of the same word as the token before it."""


@dataclass(frozen=True)
class Entity:
    label: str
    score: float
    pieces: list[str]
    start: int
    end: int
    index: int
    """The position of its first token."""

    @property
    def span(self) -> dict[str, Any]:
        return {"score": self.score, "start": self.start, "end": self.end}


def find(tokens: Sequence[Token], scores: NDArray[Any], labels: Labels, strategy: str) -> list[Entity]:
    """Return the entities in one window. `scores` has a row for each position.

    Under the strategies `none` and `simple`, each token is labelled on its own. The others label whole words.
    """
    words: list[list[Token]] = []
    for token in tokens:
        if words and token.continues and strategy not in ("none", "simple"):
            words[-1].append(token)
        else:
            words.append([token])
    labelled = [
        _label_word(word, scores[[each.position for each in word]], labels, strategy) for word in words
    ]
    return labelled if strategy == "none" else _join_words(labelled)


def without_overlaps(found: Iterable[Entity]) -> list[Entity]:
    """Where two windows found overlapping entities, keep the longer one, or else the higher score."""
    kept: list[Entity] = []
    for entity in sorted(found, key=lambda each: each.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept


def _label_word(word: Sequence[Token], scores: NDArray[Any], labels: Labels, strategy: str) -> Entity:
    """Choose one label for a word from the scores of its tokens."""
    if strategy == "average":
        row = scores.mean(0)
    elif strategy == "max":
        row = scores[scores.max(1).argmax()]
    else:
        row = scores[0]
    pieces, first = [token.piece for token in word], word[0]
    return Entity(labels[row.argmax()], float(row.max()), pieces, first.start, word[-1].end, first.position)


def _join_words(words: Iterable[Entity]) -> list[Entity]:
    """Join neighbouring words with the same label into one entity, unless a `B-` label starts a new one."""
    groups: list[list[Entity]] = []
    for word in words:
        bare = replace(word, label=word.label[2:]) if word.label.startswith(("B-", "I-")) else word
        if groups and groups[-1][-1].label == bare.label and not word.label.startswith("B-"):
            groups[-1].append(bare)
        else:
            groups.append([bare])
    return [
        replace(
            group[0],
            score=fmean(word.score for word in group),
            pieces=[piece for word in group for piece in word.pieces],
            end=group[-1].end,
        )
        for group in groups
    ]
