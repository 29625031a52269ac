"""Shortens a pair of long texts before a tokenizer truncates it.

To truncate a pair, the tokenizer combines every piece that it drops from one text with every piece of the
other. For long texts, that takes a great deal of time and memory.
"""

from collections.abc import Sequence

_SPARE_TOKENS = 16


def shorten_pair(
    pair: Sequence[str],
    parts: Sequence[str],
    offsets: Sequence[Sequence[tuple[int, int]]],
    limit: int,
    *,
    keep_end: bool,
    prompt_tokens: int = 0,
) -> list[str]:
    """Cut each text to a little over `limit` tokens, and keep the longer one longer.

    `parts` has the piece of each text that was tokenised, and `offsets` the span of each of its tokens. A
    prompt of `prompt_tokens` will go before the first text.
    """
    lengths = [len(offsets[at]) * len(pair[at]) / max(len(parts[at]), 1) for at in (0, 1)]
    lengths[0] += prompt_tokens
    shortened = []
    for part, spans, length, extra in zip(parts, offsets, lengths, (0, prompt_tokens), strict=True):
        most = limit + _SPARE_TOKENS * (1 + (length > min(lengths))) + extra
        if len(spans) > most:
            part = part[spans[-most][0] :] if keep_end else part[: spans[most - 1][1]]
        shortened.append(part)
    return shortened
