"""Turns text into token ids, and truncates it to fit the model."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from batchyard.authoring import Request
from batchyard.errors import InvalidInput
from batchyard.messages import TOKENS, TRUNCATED
from batchyard.sources.file_filter import FileFilter, is_configuration
from batchyard.tasks.base.parameters import read_choice, read_flag
from batchyard.tasks.checkpoints.config import count_embeddings, count_positions, read_config
from batchyard.tasks.checkpoints.parts import load_part
from batchyard.tasks.checkpoints.remote_code import own_classes
from batchyard.tasks.checkpoints.sentence_architectures import UNSTATED_LIMIT
from batchyard.tasks.checkpoints.shared_parts import shared_part
from batchyard.tasks.text.long_pairs import shorten_pair

MAX_CHARACTERS = 1_000_000
"""The most characters that are tokenised to fill one model input. Each costs hundreds of bytes."""
TRUNCATION_PARAMETERS = ("truncate", "truncation_direction")
"""The request parameters that a `Tokenizer` reads."""

_CHARACTERS_PER_TOKEN = 16
"""This is generous, so that the first slice of a long text nearly always has enough tokens."""
_TEXTS_PER_CALL = 32
"""This bounds the memory of one call to the library, however many texts an input has."""
_LONGEST_WORD = 20_000
_SPACE = re.compile(r"\s")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
"""Matches half of an emoji, as JavaScript leaves when it cuts a string. Tokenizers raise on those."""
_NON_TOKENIZER_FILE = re.compile(
    r"(config|modules|adapter_config|config_sentence_transformers|sentence_.*_config|trainer_state)\.json"
    r"|\w+_results\.json|.*\.index\.json"
)
"""Matches the small files in which fine-tunes differ, and that do not decide how a text is tokenised."""


class Tokenizer:
    """Wraps a checkpoint's tokenizer, and truncates at `limit` tokens, or at its own limit if that is None.

    It gives the same ids as the library would, but tokenises only as much of a huge text as can fit. It
    changes the library's truncation settings as it works, so only one thread may use it at a time.
    """

    def __init__(self, folder: Path, limit: int | None, trusted: bool) -> None:
        self.library = tokenizer = load_part("tokenizer", folder, trusted)
        self.limit: int = limit or tokenizer.model_max_length
        self.pad_id: int = tokenizer.pad_token_id or 0
        self.special_ids = frozenset(tokenizer.all_special_ids)
        config = read_config(folder / "config.json")
        self._table_sizes = count_embeddings(config.get("text_config") or config)
        self._keeps_end = tokenizer.truncation_side == "left"
        self._encode_all: Callable[[list[str]], list[list[int]]]
        is_from_transformers = type(tokenizer).__module__.startswith("transformers.")
        if is_from_transformers and (backend := getattr(tokenizer, "backend_tokenizer", None)):
            # The backend is called directly, because its wrapper costs more than tokenising a sentence does.
            backend.no_padding()
            backend.no_truncation()
            self._encode_all = lambda texts: [each.ids for each in backend.encode_batch_fast(texts)]
        else:
            self._encode_all = lambda texts: [tokenizer.encode(text, verbose=False) for text in texts]
        # Count the special tokens before and after every text, which truncation must keep.
        markers, word = self._encode_all(["", "a"])
        self._leading = next((at for at, marker in enumerate(markers) if marker != word[at]), len(markers))
        self._trailing = len(markers) - self._leading

    @classmethod
    def within_positions(cls, folder: Path, limit: int | None, trusted: bool) -> Self:
        """Return a tokenizer that never gives more tokens than the folder's network can take."""
        tokenizer = cls(folder, limit, trusted)
        config = read_config(folder / "config.json")
        positions = count_positions(config) or count_positions(config.get("text_config") or {})
        tokenizer.limit = min(tokenizer.limit, positions or limit or UNSTATED_LIMIT)
        return tokenizer

    def __call__(
        self, text: str, *, truncate: bool = True, keep_end: bool | None = None
    ) -> tuple[list[int], bool]:
        """Return the ids, and whether the text was truncated to fit."""
        keep_end = self._keeps_end if keep_end is None else keep_end
        return self._fit(self._encode_enough(text, keep_end)[1], truncate, keep_end)

    def _fit(self, ids: list[int], truncate: bool, keep_end: bool) -> tuple[list[int], bool]:
        if not ids:
            raise InvalidInput("the text is empty")
        if len(ids) <= self.limit:
            return ids, False
        if not truncate:
            raise self._too_long()
        head = self._leading if keep_end else self.limit - self._trailing
        return ids[:head] + ids[len(ids) - (self.limit - head) :], True

    def ids_for(self, request: Request, text: str) -> list[int]:
        """Return a text's ids, truncated as the request allows, and record their count on the request."""
        return self.ids_for_each([request], [text])[0]

    def ids_for_each(self, requests: Sequence[Request], texts: Sequence[str]) -> list[list[int]]:
        """Do the same for one text of each request, in bulk. The requests have the same parameters."""
        truncate, keep_end = self._read_truncation(requests[0])
        short = self._encode_lazily([replace_surrogates(text) for text in texts if self._is_short(text)])
        rows = []
        for request, text in zip(requests, texts, strict=True):
            whole = next(short) if self._is_short(text) else self._encode_enough(text, keep_end)[1]
            ids, was_truncated = self._fit(whole, truncate, keep_end)
            self.refuse_unknown(ids)
            record_tokens(request, len(ids), was_truncated)
            rows.append(ids)
        return rows

    def encoding_for(self, request: Request, *texts: str, **options: Any) -> Any:
        """Do the same for a text or a pair, and return the library's whole encoding.

        Its offsets count from the start of the original text only if truncation removes the end.
        """
        truncate, keep_end = self._read_truncation(request)
        parts = [self._encode_enough(text, keep_end)[0] for text in texts]
        self.library.truncation_side = "left" if keep_end else "right"
        encoding = self.encode(parts, **options)
        if not encoding["input_ids"][0]:
            raise InvalidInput("the text is empty")
        if was_truncated := len(encoding["input_ids"][0]) > self.limit:
            if not truncate:
                raise self._too_long()
            if parts[1:] and self.library.is_fast:
                offsets = list(map(self._offsets, parts))
                parts = shorten_pair(texts, parts, offsets, self.limit, keep_end=keep_end)
            encoding = self.encode(parts, truncation=True, max_length=self.limit, **options)
        self.refuse_unknown(encoding["input_ids"][0], *encoding.get("token_type_ids", ()))
        record_tokens(request, len(encoding["input_ids"][0]), was_truncated)
        return encoding

    def encodings_for_each(
        self, requests: Sequence[Request], inputs: Sequence[Sequence[str]]
    ) -> list[Mapping[str, list[int]]]:
        """Return the ids that `encoding_for` would for each request's texts, mostly from one call.

        Each request has one text or a pair. They all have the same parameters.
        """
        self._read_truncation(requests[0])  # This raises for a bad value, even if no text is truncated.
        alike = (at for at, texts in enumerate(inputs) if len(texts) == len(inputs[0]))
        short = [at for at in alike if all(map(self._is_short, inputs[at]))]
        columns = zip(*(map(replace_surrogates, inputs[at]) for at in short), strict=True)
        whole = self.library(*map(list, columns), verbose=False, return_attention_mask=False) if short else {}
        found = {at: {name: rows[row] for name, rows in whole.items()} for row, at in enumerate(short)}
        for at, request in enumerate(requests):
            if at in found and 0 < len(ids := found[at]["input_ids"]) <= self.limit:
                self.refuse_unknown(ids, found[at].get("token_type_ids", (0,)))
                record_tokens(request, len(ids), False)
            else:
                found[at] = {name: rows[0] for name, rows in self.encoding_for(request, *inputs[at]).items()}
        return [found[at] for at in range(len(requests))]

    def encode(self, texts: Sequence[str], **options: Any) -> Any:
        """Encode a text or a pair as a batch of one. Outside a batch, an empty second text is ignored."""
        batches = ([replace_surrogates(text)] for text in texts)
        try:
            return self.library(*batches, verbose=False, **options)
        finally:
            if backend := getattr(self.library, "backend_tokenizer", None):
                backend.no_truncation()

    def first_tokens(self, text: str, tokens: int) -> str:
        """Return the start of the text, up to that number of tokens."""
        part, _ = self._encode_enough(text, False)
        offsets = self._offsets(part)
        return part[: offsets[tokens - 1][1]] if len(offsets) > tokens else text

    def enough_of(self, text: str) -> str:
        """Return the text, or if it is huge, a part from its start that has more tokens than fit."""
        return self._encode_enough(text, False)[0]

    def _offsets(self, text: str) -> Any:
        return self.encode([text], add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"][0]

    def _read_truncation(self, request: Request) -> tuple[bool, bool]:
        """Return whether the request allows truncation, and whether it keeps the end of the text."""
        side = read_choice(request.parameters, "truncation_direction", ("left", "right", "Left", "Right"))
        keep_end = side.lower() == "left" if side else self._keeps_end
        return read_flag(request.parameters, "truncate") is not False, keep_end

    def refuse_unknown(self, ids: Sequence[int], type_ids: Sequence[int] = (0,)) -> None:
        """Refuse an id that has no embedding. On a GPU, looking one up would end the infer process."""
        tokens, types = self._table_sizes
        if (highest := max(ids)) >= tokens:
            token = self.library.convert_ids_to_tokens(highest)
            raise InvalidInput(
                f"the model has no embedding for the token {token!r} (id {highest}): send the text without it"
            )
        if max(type_ids) >= types:
            raise InvalidInput("the model has no embedding for the second text of a pair: send a single text")

    def _encode_lazily(self, texts: list[str]) -> Iterator[list[int]]:
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            yield from self._encode_all(texts[start : start + _TEXTS_PER_CALL])

    def _is_short(self, text: str) -> bool:
        """Return whether `_encode_enough` would tokenise the whole text at once."""
        return len(text) <= self.limit * _CHARACTERS_PER_TOKEN

    def _too_long(self) -> InvalidInput:
        return InvalidInput(f"the text is over this model's {self.limit} tokens: shorten it, or set truncate")

    def _encode_enough(self, text: str, keep_end: bool) -> tuple[str, list[int]]:
        """Return a part of the text that fills the model, and its ids, without tokenising all the rest."""
        window = self.limit * _CHARACTERS_PER_TOKEN
        maximum = max(MAX_CHARACTERS, window)
        while True:
            part = _kept_part(text, window, keep_end)
            (ids,) = self._encode_all([replace_surrogates(part)])
            # With twice the tokens needed, a word that the slice split lies far past the limit.
            if len(part) == len(text) or len(ids) > self.limit * (1 if window == maximum else 2):
                return part, ids
            if window == maximum:
                raise InvalidInput(
                    f"the text runs for more than {maximum:,} characters with hardly any words: "
                    "send it without the white space or the encoded data"
                )
            window = min(window * 4, maximum)


def shared_tokenizer(
    folder: Path, limit: int | None, trusted: bool, *, lower_case: bool = False
) -> Tokenizer:
    """Return a tokenizer as `within_positions` does, which other processors may have too. Do not change it.

    Only the thread that runs the processors may tokenise with it. A load, which runs on another, must not.
    """

    def load() -> Tokenizer:
        tokenizer = Tokenizer.within_positions(folder, limit, trusted)
        if lower_case:
            _lower_case(tokenizer.library)
        return tokenizer

    if trusted and own_classes(folder):  # Its own code may read any file.
        return load()
    config, small = read_config(folder / "config.json"), FileFilter("built-in", weights=False)
    of_text = config.get("text_config") or {}
    chosen_by = [
        config.get(key) for key in ("model_type", "tokenizer_class", "model_name", "transformers_version")
    ]
    sizes = count_embeddings(of_text or config), count_positions(config), count_positions(of_text)
    files = (
        file
        for file in folder.iterdir()
        if is_configuration(file.name, small) and not _NON_TOKENIZER_FILE.fullmatch(file.name)
    )
    return shared_part(files, ("tokenizer", limit, lower_case, trusted, repr(chosen_by), sizes), load)


def replace_surrogates(text: str) -> str:
    """Put the replacement character in place of each surrogate, so that every offset stays the same."""
    return _SURROGATE.sub("\ufffd", text)


def _lower_case(tokenizer: Any) -> None:
    """Make the tokenizer lower the case. Unlike `str.lower`, that leaves special tokens in a text intact."""
    from tokenizers import normalizers

    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rest = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    else:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True


def _kept_part(text: str, length: int, keep_end: bool) -> str:
    """Return about `length` characters from one end of the text, extended to the end of a word.

    How sentencepiece splits the start of a word can depend on its end.
    """
    if len(text) <= length:
        return text
    reach = length + _LONGEST_WORD
    part = text[: -reach - 1 : -1] if keep_end else text[:reach]
    space = _SPACE.search(part, length)
    if space:
        part = part[: space.start()]
    elif len(text) > reach:  # The word has no end within reach.
        part = part[:length]
    return part[::-1] if keep_end else part


def record_tokens(request: Request, tokens: int, was_truncated: bool) -> None:
    """Record the token count, and any truncation, which the gateway reports with the answer."""
    request.state[TOKENS] = request.state.get(TOKENS, 0) + tokens
    if was_truncated:
        request.state[TRUNCATED] = True
