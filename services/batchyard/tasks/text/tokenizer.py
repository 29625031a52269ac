"""Turns text into token ids."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from batchyard.authoring import Request
from batchyard.errors import InvalidInput, LoadError
from batchyard.messages import TOKENS, TRUNCATED
from batchyard.tasks.base.parameters import read_choice, read_flag
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints.config import count_embeddings, count_positions, has_vocabulary, read_config
from batchyard.tasks.checkpoints.remote_code import pretrained_options, untrusted_code_error

MAX_CHARACTERS = 1_000_000
"""The most that is tokenised in search of a model's fill of tokens. Each takes hundreds of bytes."""
TRUNCATION_PARAMETERS = ("truncate", "truncation_direction")
"""The parameters that a `Tokenizer` reads."""

_UNSTATED_LIMIT = 8192
"""For a checkpoint that names no limit at all: attention's memory grows with the square of the length."""
_CHARACTERS_A_TOKEN = 16
"""Generous, so that the first look at a long text nearly always finds enough tokens."""
_SPARE_TOKENS = 16
_LONGEST_WORD = 20_000
_SPACE = re.compile(r"\s")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
"""Half an emoji, as JavaScript leaves when it cuts a string. Tokenizers raise on it."""


class Tokenizer:
    """The checkpoint's tokenizer, cutting at `limit` tokens or, if that is `None`, at its own limit."""

    def __init__(self, folder: Path, limit: int | None, trusted: bool) -> None:
        self.library = tokenizer = load_tokenizer(folder, trusted)
        self.limit: int = limit or tokenizer.model_max_length
        self.pad_id: int = tokenizer.pad_token_id or 0
        self.special_ids = frozenset(tokenizer.all_special_ids)
        config = read_config(folder / "config.json")
        self._table_sizes = count_embeddings(config.get("text_config") or config)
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
        # How many markers go before and after every text, which a cut must keep.
        markers, word = self._encode(""), self._encode("a")
        self._leading = next((at for at, marker in enumerate(markers) if marker != word[at]), len(markers))
        self._trailing = len(markers) - self._leading

    @classmethod
    def within_positions(cls, folder: Path, limit: int | None, trusted: bool) -> Self:
        """One that never gives more tokens than the folder's network can take."""
        tokenizer = cls(folder, limit, trusted)
        positions = count_positions(read_config(folder / "config.json"))
        tokenizer.limit = min(tokenizer.limit, positions or limit or _UNSTATED_LIMIT)
        return tokenizer

    def __call__(
        self, text: str, *, truncate: bool = True, keep_end: bool | None = None
    ) -> tuple[list[int], bool]:
        """The ids, and whether the text was cut to fit."""
        keep_end = self._keeps_end if keep_end is None else keep_end
        _, ids = self._encode_enough(text, keep_end)
        if not ids:
            raise InvalidInput("the text is empty")
        if len(ids) <= self.limit:
            return ids, False
        if not truncate:
            raise self._too_long()
        head = self._leading if keep_end else self.limit - self._trailing
        return ids[:head] + ids[len(ids) - (self.limit - head) :], True

    def for_request(self, request: Request, text: str) -> list[int]:
        """The ids, cut or not as the request says. Its caller is told of a cut."""
        truncate, keep_end = self._cutting(request)
        ids, was_cut = self(text, truncate=truncate, keep_end=keep_end)
        self._refuse_unknown(ids)
        _note(request, len(ids), was_cut)
        return ids

    def in_full(self, request: Request, *texts: str, **options: Any) -> Any:
        """The same for a text or a pair, with all that the library gives besides the ids.

        Offsets count from the start of a text only if its end is what is cut.
        """
        truncate, keep_end = self._cutting(request)
        parts = [self._encode_enough(text, keep_end)[0] for text in texts]
        self.library.truncation_side = "left" if keep_end else "right"
        encoding = self.encode(parts, **options)
        if not encoding["input_ids"][0]:
            raise InvalidInput("the text is empty")
        if was_cut := len(encoding["input_ids"][0]) > self.limit:
            if not truncate:
                raise self._too_long()
            if parts[1:] and self.library.is_fast:
                parts = self._shortened(texts, parts, keep_end)
            encoding = self.encode(parts, truncation=True, max_length=self.limit, **options)
        self._refuse_unknown(encoding["input_ids"][0], *encoding.get("token_type_ids", ()))
        _note(request, len(encoding["input_ids"][0]), was_cut)
        return encoding

    def encode(self, texts: Sequence[str], **options: Any) -> Any:
        """A text or a pair, as a batch of one: alone, an empty second text would count as none."""
        batches = ([_SURROGATE.sub("\ufffd", text)] for text in texts)
        try:
            return self.library(*batches, verbose=False, **options)
        finally:
            if backend := getattr(self.library, "backend_tokenizer", None):
                backend.no_truncation()

    def start_of(self, text: str, tokens: int) -> str:
        """As much of it as makes so many tokens."""
        part, _ = self._encode_enough(text, False)
        offsets = self._offsets(part)
        return part[: offsets[tokens - 1][1]] if len(offsets) > tokens else text

    def _shortened(self, pair: Sequence[str], parts: Sequence[str], keep_end: bool) -> list[str]:
        """Each part to a little over the limit, and that of the longer text to a little more.

        As it cuts a pair, the library joins each piece that it drops of one text to each of the other.
        """
        offsets = list(map(self._offsets, parts))
        lengths = [len(offsets[at]) * len(pair[at]) / max(len(parts[at]), 1) for at in (0, 1)]
        shortened = []
        for part, places, length in zip(parts, offsets, lengths, strict=True):
            most = self.limit + _SPARE_TOKENS * (1 + (length > min(lengths)))
            if len(places) > most:
                part = part[places[-most][0] :] if keep_end else part[: places[most - 1][1]]
            shortened.append(part)
        return shortened

    def _offsets(self, text: str) -> Any:
        return self.encode([text], add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"][0]

    def _cutting(self, request: Request) -> tuple[bool, bool]:
        side = read_choice(request.parameters, "truncation_direction", ("left", "right", "Left", "Right"))
        keep_end = side.lower() == "left" if side else self._keeps_end
        return read_flag(request.parameters, "truncate") is not False, keep_end

    def _refuse_unknown(self, ids: Sequence[int], type_ids: Sequence[int] = (0,)) -> None:
        """Refuse an id that has no embedding. On a GPU, looking one up would end the infer process."""
        tokens, types = self._table_sizes
        if (highest := max(ids)) >= tokens:
            token = self.library.convert_ids_to_tokens(highest)
            raise InvalidInput(
                f"the model has no embedding for the token {token!r} (id {highest}): send the text without it"
            )
        if max(type_ids) >= types:
            raise InvalidInput("the model has no embedding for the second text of a pair: send a single text")

    def _too_long(self) -> InvalidInput:
        return InvalidInput(f"the text is over this model's {self.limit} tokens: shorten it, or set truncate")

    def _encode_enough(self, text: str, keep_end: bool) -> tuple[str, list[int]]:
        """Spares a worker from tokenising megabytes that would then be cut off."""
        window = self.limit * _CHARACTERS_A_TOKEN
        most = max(MAX_CHARACTERS, window)
        while True:
            part = _kept_part(text, window, keep_end)
            ids = self._encode(_SURROGATE.sub("\ufffd", part))
            # With twice the tokens, whatever the window split is far past the limit.
            if len(part) == len(text) or len(ids) > self.limit * (1 if window == most else 2):
                return part, ids
            if window == most:
                raise InvalidInput(
                    f"the text runs for more than {most:,} characters with hardly any words: "
                    "send it without the white space or the encoded data"
                )
            window = min(window * 4, most)


class TextProcessor(BuiltinProcessor):
    """The base of the processors that classify a text or its tokens."""

    def warm(self) -> None:
        _ = self.tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.within_positions(self.context.path, None, self.trusted)


def _kept_part(text: str, length: int, keep_end: bool) -> str:
    """Goes on to the end of a word: how sentencepiece splits a word's start can depend on its end."""
    if len(text) <= length:
        return text
    reach = length + _LONGEST_WORD
    part = text[: -reach - 1 : -1] if keep_end else text[:reach]
    space = _SPACE.search(part, length)
    if space:
        part = part[: space.start()]
    elif len(text) > reach:  # the word has no end within reach
        part = part[:length]
    return part[::-1] if keep_end else part


def _note(request: Request, tokens: int, was_cut: bool) -> None:
    """For the answer's count of tokens, and its mark of a cut."""
    request.state[TOKENS] = request.state.get(TOKENS, 0) + tokens
    if was_cut:
        request.state[TRUNCATED] = True


def load_tokenizer(folder: Path, trusted: bool) -> Any:
    with pretrained_options("tokenizer", folder, trusted) as options:
        import transformers

        stated = read_config(folder / "tokenizer_config.json", required=False)
        name = str(stated.get("tokenizer_class")).removesuffix("Fast")
        is_its_own = "Tokenizer" in str(stated.get("auto_map")) and not hasattr(transformers, name)
        # In either case transformers would make one up: a generic tokenizer, or one that knows no words.
        if is_its_own and not trusted:
            raise untrusted_code_error("tokenizer")
        if not is_its_own and not has_vocabulary(folder):
            raise LoadError(f"the checkpoint has no tokenizer files in {folder}")
        return transformers.AutoTokenizer.from_pretrained(folder, **options)
