"""Provides fine-tunes of a tiny BERT that mix ranks, targets and heads, and PEFT's answers for them."""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import adapters, checked_requests, references, stand_ins
from benchmarks.adapters import Lora
from benchmarks.load import BenchmarkError

SAME_SCORE = 0.001
SHAPES = [
    Lora(8),
    Lora(8),
    Lora(2, ("key",)),
    Lora(16, ("query", "key", "value", "output.dense")),
    Lora(4, labels=3),
    Lora(4, labels=3),
    Lora(8, ("value", "intermediate.dense"), labels=2),
    Lora(1, ("query",), labels=7),
]
"""Some shapes come twice, so that an answer from the wrong fine-tune cannot be told by its form."""


def folders(count: int) -> list[Path]:
    """Return the folders of adapters of `stand_ins.tiny_bert`, which cycle through `SHAPES`."""
    return adapters.of_base(stand_ins.tiny_bert(), list(itertools.islice(itertools.cycle(SHAPES), count)))


def texts(count: int) -> list[str]:
    draws = random.Random(0)
    return [" ".join(draws.choices(stand_ins.WORDS, k=draws.randint(2, 40))) for _ in range(count)]


def answers(adapter_folders: Sequence[Path | None], inputs: Sequence[str]) -> list[list[Any]]:
    """Return the right answers, by adapter and then by text. None stands for the base."""
    return references.fine_tune_answers(stand_ins.tiny_bert(), adapter_folders, inputs)


def is_right(expected: Sequence[Any], answer: Any) -> bool:
    """Return whether the answer to a list of texts matches their entries of `answers`."""
    return len(answer) == len(expected) and all(map(_matches, expected, answer))


def require_distinct(expected: Sequence[Sequence[Any]]) -> None:
    """Raise BenchmarkError if one model's answer to a text would pass as another's."""
    for one, other in itertools.combinations(expected, 2):
        if any(map(_matches, one, other)):
            raise BenchmarkError("two of the fine-tunes cannot be told apart")


def _matches(expected: list[Any], answer: Any) -> bool:
    if len(answer) != len(expected) or type(answer[0]) is not type(expected[0]):
        return False
    if not isinstance(expected[0], dict):
        return checked_requests.is_near(np.array(expected, np.float32), checked_requests.SAME_COSINE, answer)
    scores = {each["label"]: each["score"] for each in answer}
    return all(abs(scores.get(each["label"], np.inf) - each["score"]) <= SAME_SCORE for each in expected)
