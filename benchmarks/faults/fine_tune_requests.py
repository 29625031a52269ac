"""Builds the chaos run's requests to several fine-tunes of one tiny base, and to the base itself."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks import stack, stand_ins, tiny_fine_tunes
from benchmarks.load import CheckedRequest

TEXTS = tiny_fine_tunes.texts(40)


@dataclass(frozen=True)
class FineTuneRequest(CheckedRequest):
    items: int = 1
    of_siblings: Sequence[Sequence[Any]] = ()
    """What each of the other fine-tunes would answer."""

    def is_from_sibling(self, answer: Any) -> bool:
        """Return whether any item was given another fine-tune's answer."""
        try:
            return any(
                tiny_fine_tunes.is_right([expected], [given])
                for sibling in self.of_siblings
                for expected, given in zip(sibling, answer, strict=True)
            )
        except (TypeError, ValueError, LookupError):  # The answer has the wrong shape.
            return False


def models() -> list[stack.Document]:
    """Return the resources. They name their engine, so that a restarted infer does not choose it again."""
    base = f"file://{stand_ins.tiny_bert()}"
    spec = {"engine": "onnx", "batching": {"maxWaitMilliseconds": 10}}
    return [
        stack.model(name, f"file://{folder}", base=base, **spec)
        if folder
        else stack.model(name, base, **spec)
        for name, folder in _folders().items()
    ]


def mixture(seed: int) -> Iterator[FineTuneRequest]:
    """Yield requests to each model in turn. A tenth have several texts."""
    draws, expected = random.Random(seed), _expected()
    while True:
        for name in draws.sample(list(expected), len(expected)):
            chosen = draws.sample(range(len(TEXTS)), draws.randint(2, 5) if draws.random() < 0.1 else 1)
            answers = {model: [own[at] for at in chosen] for model, own in expected.items()}
            yield request(name, [TEXTS[at] for at in chosen], answers)


def request(name: str, texts: Sequence[str], answers: dict[str, list[Any]]) -> FineTuneRequest:
    """Return a request to one model. `answers` has every model's answers to the texts."""
    return FineTuneRequest(
        name,
        json.dumps({"inputs": texts}).encode(),
        partial(tiny_fine_tunes.is_right, answers[name]),
        items=len(texts),
        of_siblings=[own for model, own in answers.items() if model != name],
    )


def _folders() -> dict[str, Path | None]:
    adapters = tiny_fine_tunes.folders(len(tiny_fine_tunes.SHAPES))
    return {"base": None, **{f"tuned-{number}": folder for number, folder in enumerate(adapters)}}


@cache
def _expected() -> dict[str, list[Any]]:
    folders = _folders()
    answers = tiny_fine_tunes.answers(list(folders.values()), TEXTS)
    tiny_fine_tunes.require_distinct(answers)
    return dict(zip(folders, answers, strict=True))
