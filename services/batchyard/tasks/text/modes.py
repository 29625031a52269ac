"""The modes in which a text embedder, classifier or reranker gives something other than its usual answer.

Only the stages have a model's tokenizer and its encoder, so the gateway asks for these with an ordinary
request that has the parameter `MODE`. The gateway refuses that parameter from a caller. This module is plain
data, so the gateway may import it.
"""

from enum import StrEnum

import msgspec

MODE = "batchyard.mode"


class TextMode(StrEnum):
    TOKENIZE = "tokenize"
    """Answers a text with a list of `TextToken`. It reads `prompt_name` and `add_special_tokens`."""
    DECODE = "decode"
    """Answers a list of token ids with a text. It reads `skip_special_tokens`."""
    DESCRIBE = "describe"
    """Answers any input with a `TextModelFacts`."""
    PER_TOKEN = "per_token"
    """Answers a text with the encoder's vector for each token. Only a dense embedder has this mode."""


INSPECTIONS = (TextMode.TOKENIZE, TextMode.DECODE, TextMode.DESCRIBE)
"""The modes that run no network."""


class TextToken(msgspec.Struct):
    id: int
    text: str
    special: bool
    """Whether the tokenizer added it, in which case it has no offsets."""
    start: int | None
    stop: int | None
    """The offsets count the bytes of the prompt and the text in UTF-8."""


class TextModelFacts(msgspec.Struct):
    """What a checkpoint's files say. A fact is None if it is unknown, or does not apply."""

    max_tokens: int | None = None
    pooling: tuple[str, ...] | None = None
    """The pooling modes, by sentence-transformers' names."""
    labels: list[str] | None = None
