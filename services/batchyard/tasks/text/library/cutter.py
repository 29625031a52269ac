"""Cuts huge texts before the library sees them, because it tokenises a whole text before it truncates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tokenizers

from batchyard.errors import InvalidInput
from batchyard.tasks.text.long_pairs import shorten_pair
from batchyard.tasks.text.tokenizer import MAX_CHARACTERS

_CHARACTERS_PER_TOKEN = 16


class TextCutter:
    """Removes only text that truncation would remove anyway, so the model reads the same tokens.

    The tokenizer is transformers', or a bare one from `tokenizers`, as a static embedding has. `limit` is the
    most tokens that the model reads, or None if it reads them all.
    """

    def __init__(self, tokenizer: Any, limit: int | None) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._is_bare = isinstance(tokenizer, tokenizers.Tokenizer)
        self._has_offsets = getattr(tokenizer, "is_fast", False)

    @contextmanager
    def truncating(self, side: str | None) -> Iterator[None]:
        """Make the tokenizer drop that side of a long text. None leaves the checkpoint's choice."""
        usual = self._side
        self._set_side(side or usual)
        try:
            yield
        finally:
            self._set_side(usual)

    def shorten(self, texts: Sequence[str], prompt: str) -> list[str]:
        """Return a text or a pair, with little more than can fit. The prompt will go before the first."""
        keep_end = self._side == "left"
        parts = [self._enough_of(text, keep_end) for text in texts]
        if len(parts) == 1 or not (self._limit and self._has_offsets) or max(map(len, parts)) <= self._limit:
            return parts
        offsets = list(map(self._offsets, parts))
        # The prompt is counted in place, since its last word and the text's first may be one.
        prompt_tokens = self.count(prompt + parts[0]) - len(offsets[0]) if prompt else 0
        return shorten_pair(
            texts, parts, offsets, self._limit, keep_end=keep_end, prompt_tokens=prompt_tokens
        )

    def first_tokens(self, text: str, tokens: int) -> str:
        """Return the start of the text, up to that number of tokens."""
        if not self._has_offsets:
            raise InvalidInput("this model's tokenizer cannot cut a document: leave out max_tokens_per_doc")
        offsets = self._offsets(part := self._enough_of(text, False))
        return part[: offsets[tokens - 1][1]] if len(offsets) > tokens else text

    def count(self, text: str) -> int:
        """Count a whole text's tokens, without the special ones. The model must have a limit."""
        if not self._is_bare:
            return len(self._tokenizer.tokenize(text))
        truncation = self._tokenizer.truncation
        self._tokenizer.no_truncation()
        try:
            return len(self._tokenizer.encode(text, add_special_tokens=False))
        finally:
            self._tokenizer.enable_truncation(**truncation)

    @property
    def _side(self) -> str:
        if self._is_bare:
            return str((self._tokenizer.truncation or {}).get("direction", "right"))
        return str(getattr(self._tokenizer, "truncation_side", "right"))

    def _set_side(self, side: str) -> None:
        if hasattr(self._tokenizer, "truncation_side"):
            self._tokenizer.truncation_side = side
        elif self._is_bare and self._tokenizer.truncation:
            self._tokenizer.enable_truncation(**self._tokenizer.truncation | {"direction": side})

    def _enough_of(self, text: str, keep_end: bool) -> str:
        """Return a part of the text that overfills the model, without tokenising all the rest."""
        window = min((self._limit or MAX_CHARACTERS) * _CHARACTERS_PER_TOKEN, MAX_CHARACTERS)
        while len(text) > window:
            part = text[-window:] if keep_end else text[:window]
            # With twice the tokens needed, a word that the slice split lies far past the limit.
            if self._limit and self.count(part) > self._limit * (1 if window == MAX_CHARACTERS else 2):
                return part
            if window == MAX_CHARACTERS:
                raise InvalidInput(
                    f"the model would have to read more than {MAX_CHARACTERS:,} characters of this text:"
                    " shorten it"
                )
            window = min(window * 4, MAX_CHARACTERS)
        return text

    def _offsets(self, text: str) -> Any:
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return found["offset_mapping"]
