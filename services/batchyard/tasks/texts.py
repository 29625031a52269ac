"""Turns text into token ids."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchyard.errors import InvalidInput, LoadError
from batchyard.tasks.checkpoint import has_vocabulary, read_config
from batchyard.tasks.remote_code import from_pretrained, untrusted

_CHARACTERS_A_TOKEN = 16
"""Generous, so that the first look at a long text nearly always finds enough tokens."""


class Tokenizer:
    """The checkpoint's tokenizer, cutting at `limit` tokens or, if that is `None`, at its own limit."""

    def __init__(self, folder: Path, limit: int | None, trusted: bool) -> None:
        tokenizer = _load(folder, trusted)
        self.limit: int = limit or tokenizer.model_max_length
        self.pad_id: int = tokenizer.pad_token_id or 0
        self.special_ids = frozenset(tokenizer.all_special_ids)
        self._keeps_end = tokenizer.truncation_side == "left"
        self._encode: Callable[[str], list[int]]
        is_the_librarys = type(tokenizer).__module__.startswith("transformers.")
        if is_the_librarys and (backend := getattr(tokenizer, "backend_tokenizer", None)):
            # Called directly, because the wrapper costs more than tokenising a sentence does.
            backend.no_padding()
            backend.no_truncation()
            self._encode = lambda text: backend.encode(text).ids
        else:
            self._encode = lambda text: tokenizer.encode(text, verbose=False)
        markers, word = self._encode(""), self._encode("a")
        self._leading = next((at for at, marker in enumerate(markers) if marker != word[at]), len(markers))
        self._trailing = len(markers) - self._leading

    def __call__(self, text: str, *, truncate: bool = True) -> list[int]:
        ids = self._encode_enough(text)
        if not ids:
            raise InvalidInput("the text is empty")
        if len(ids) <= self.limit:
            return ids
        if not truncate:
            raise InvalidInput(
                f"the text is over this model's {self.limit} tokens: shorten it, or set truncate"
            )
        head = self._leading if self._keeps_end else self.limit - self._trailing
        return ids[:head] + ids[len(ids) - (self.limit - head) :]

    def _encode_enough(self, text: str) -> list[int]:
        """Spares a worker from tokenising megabytes that would then be cut off."""
        window = self.limit * _CHARACTERS_A_TOKEN
        while window < len(text):
            ids = self._encode(text[-window:] if self._keeps_end else text[:window])
            if len(ids) > 2 * self.limit:  # so the word that the window split is far past the limit
                return ids
            window *= 4
        return self._encode(text)


def _load(folder: Path, trusted: bool) -> Any:
    with from_pretrained("tokenizer", folder, trusted) as options:
        import transformers

        stated = read_config(folder / "tokenizer_config.json", required=False)
        name = str(stated.get("tokenizer_class")).removesuffix("Fast")
        is_its_own = "Tokenizer" in str(stated.get("auto_map")) and not hasattr(transformers, name)
        # In either case transformers would make one up: a generic tokenizer, or one that knows no words.
        if is_its_own and not trusted:
            raise untrusted("tokenizer")
        if not is_its_own and not has_vocabulary(folder):
            raise LoadError(f"the checkpoint has no tokenizer files in {folder}")
        return transformers.AutoTokenizer.from_pretrained(folder, **options)
