"""Builds requests to the model in `custom/digests.py`. No two items have the same answer."""

import itertools
import json
import operator
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks import stack
from benchmarks.custom import digests
from benchmarks.load import CheckedRequest

SALTS = {"left": 0x35, "right": 0xCA}
"""The salt of each of the two models, by name."""


@dataclass(frozen=True)
class DigestRequest(CheckedRequest):
    digests: Sequence[str] = ()
    """The expected digest of each item."""


def model(name: str, options: Mapping[str, object], **spec: Any) -> stack.Document:
    return stack.custom(
        name, "Mix", "Digest", {"salt": SALTS[name], **options}, "digests", pinned=True, **spec
    )


def request(name: str, inputs: int | bytes | list[int]) -> DigestRequest:
    answers = [
        digests.summarize(digests.number_of(each), digests.mix(digests.expand(each), SALTS[name]))
        for each in (inputs if isinstance(inputs, list) else [inputs])
    ]
    is_right = partial(operator.eq, answers if isinstance(inputs, list) else answers[0])
    own = [each["digest"] for each in answers]
    if isinstance(inputs, bytes):
        return DigestRequest(name, inputs, is_right, "application/octet-stream", own)
    return DigestRequest(name, json.dumps({"inputs": inputs}).encode(), is_right, digests=own)


def mixture(seed: int) -> Iterator[DigestRequest]:
    """Yield requests to both models: a fifth are lists, a fifth raw bodies, and the rest one number."""
    draws, numbers = random.Random(seed), itertools.count()
    while True:
        name, form = draws.choice(list(SALTS)), draws.random()
        if form < 0.2:
            yield request(name, list(itertools.islice(numbers, draws.randint(1, 20))))
        elif form < 0.4:
            yield request(name, next(numbers).to_bytes(4) + draws.randbytes(draws.randint(100, 5000)))
        else:
            yield request(name, next(numbers))
