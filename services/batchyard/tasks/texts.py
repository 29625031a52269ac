"""Turns text into token ids."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchyard.authoring import Request
from batchyard.errors import InvalidInput, LoadError
from batchyard.messages import TRUNCATED
from batchyard.tasks.builtin import flag, kind_of
from batchyard.tasks.checkpoint import has_vocabulary, read_config
from batchyard.tasks.remote_code import from_pretrained, untrusted
from batchyard.tasks.signatures import as_text, format_of

MAX_CHARACTERS = 1_000_000
"""The most that is tokenised in search of a model's fill of tokens. Each takes hundreds of bytes."""

_CHARACTERS_A_TOKEN = 16
"""Generous, so that the first look at a long text nearly always finds enough tokens."""
_LONGEST_WORD = 20_000
_SPACE = re.compile(r"\s")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
"""Half an emoji, as JavaScript leaves when it cuts a string. Tokenizers raise on it."""
_MEANT_AS_A_CALL = re.compile(r"""\s*(?:'?\{|'?\[\s*["'{\]]|inputs=)""")
_FORM = re.compile(r"[\w%.\[\]-]+=[^\s&]*(?:&[\w%.\[\]-]+=[^\s&]*)*")
_HOW = 'send {"inputs": "…"}'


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

    def __call__(self, text: str, *, truncate: bool = True) -> tuple[list[int], bool]:
        """The ids, and whether the text was cut to fit."""
        ids = self._encode_enough(text)
        if not ids:
            raise InvalidInput("the text is empty")
        if len(ids) <= self.limit:
            return ids, False
        if not truncate:
            raise InvalidInput(
                f"the text is over this model's {self.limit} tokens: shorten it, or set truncate"
            )
        head = self._leading if self._keeps_end else self.limit - self._trailing
        return ids[:head] + ids[len(ids) - (self.limit - head) :], True

    def for_request(self, request: Request, text: str) -> list[int]:
        """The ids, cut or not as the request says. Its caller is told of a cut."""
        ids, was_cut = self(text, truncate=flag(request.parameters, "truncate") is not False)
        if was_cut:
            request.state[TRUNCATED] = True
        return ids

    def _encode_enough(self, text: str) -> list[int]:
        """Spares a worker from tokenising megabytes that would then be cut off."""
        window = self.limit * _CHARACTERS_A_TOKEN
        most = max(MAX_CHARACTERS, window)
        while True:
            part = self._kept_part(text, window)
            ids = self._encode(_SURROGATE.sub("\ufffd", part))
            # With twice the tokens, whatever the window split is far past the limit.
            if len(part) == len(text) or len(ids) > self.limit * (1 if window == most else 2):
                return ids
            if window == most:
                raise InvalidInput(
                    f"the text runs for more than {most:,} characters with hardly any words: "
                    "send it without the white space or the encoded data"
                )
            window = min(window * 4, most)

    def _kept_part(self, text: str, length: int) -> str:
        """Goes on to the end of a word: how sentencepiece splits a word's start can depend on its end."""
        if len(text) <= length:
            return text
        reach = length + _LONGEST_WORD
        part = text[: -reach - 1 : -1] if self._keeps_end else text[:reach]
        space = _SPACE.search(part, length)
        part = part[: space.start() if space else reach if len(text) <= reach else length]
        return part[::-1] if self._keeps_end else part


def read_text(sent: object) -> str:
    """A string, or the text in a raw body or an upload."""
    if isinstance(sent, str):
        return sent
    if not isinstance(sent, bytes):
        raise InvalidInput(f"this model takes text, not {kind_of(sent)}: {_HOW}")
    name, text = format_of(sent), as_text(sent)
    if text is None or name in ("PDF", "PostScript"):
        raise InvalidInput(f"this model takes text, not a file ({name or 'not UTF-8 or UTF-16'}): {_HOW}")
    if _MEANT_AS_A_CALL.match(text, 0, 1024) or _FORM.fullmatch(text, 0, 1024):
        raise InvalidInput(f"the body looks like JSON or a form, not like the text itself: {_HOW}")
    return text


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
