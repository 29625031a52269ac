"""Answers the modes that run no network: tokenising a text, decoding ids, and describing the model.

The stage that has the tokenizer works out the answer: preprocess on the fast path, and infer on the library
path of sentence-transformers. The answer then travels as JSON in the tensor `READY_ANSWER`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from batchyard.engines.interface import Tensors
from batchyard.errors import InvalidInput
from batchyard.tasks.base.batching import READY_ANSWER
from batchyard.tasks.base.parameters import read_flag
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text.modes import INSPECTIONS, MODE, TextMode, TextModelFacts, TextToken
from batchyard.tasks.text.tokenizer import MAX_CHARACTERS, replace_surrogates

_MAX_ID = 2**32 - 1


def is_asked_for(parameters: Mapping[str, Any]) -> bool:
    return parameters.get(MODE) in INSPECTIONS


def answer(
    sent: object, parameters: Mapping[str, Any], tokenizer: Any, facts: TextModelFacts, prompt: str = ""
) -> Tensors:
    """Answer one input. The tokenizer is transformers', or a bare one from `tokenizers`."""
    found: object = facts
    if parameters[MODE] == TextMode.TOKENIZE:
        add_special = read_flag(parameters, "add_special_tokens") is not False
        found = _tokenize(_backend(tokenizer), prompt + read_text(sent), add_special)
    elif parameters[MODE] == TextMode.DECODE:
        found = _decode(_backend(tokenizer), sent, read_flag(parameters, "skip_special_tokens") is not False)
    return {READY_ANSWER: np.frombuffer(msgspec.json.encode(found), np.uint8)}


def read_answer(outputs: Mapping[str, NDArray[Any]]) -> msgspec.Raw:
    return msgspec.Raw(outputs[READY_ANSWER].tobytes())


def _backend(tokenizer: Any) -> Any:
    """Return the `tokenizers.Tokenizer` that alone decides the tokens. Only such a one gives offsets."""
    library = type(tokenizer).__module__.partition(".")[0]
    if library == "tokenizers":
        return tokenizer
    if library == "transformers" and (backend := getattr(tokenizer, "backend_tokenizer", None)):
        return backend
    raise InvalidInput(
        "this model's tokenizer is not one of the tokenizers library, so it cannot be inspected"
    )


def _tokenize(backend: Any, text: str, add_special: bool) -> list[TextToken]:
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"a text to tokenise may have {MAX_CHARACTERS:,} characters: send it in parts")
    text = replace_surrogates(text)
    with _whole_texts(backend):
        encoding = backend.encode(text, add_special_tokens=add_special)
    in_bytes = [0, *accumulate(len(character.encode()) for character in text)]
    return [
        TextToken(id, name, True, None, None)
        if is_added
        else TextToken(id, text[start:stop], False, in_bytes[start], in_bytes[stop])
        for id, name, is_added, (start, stop) in zip(
            encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets, strict=True
        )
    ]


def _decode(backend: Any, ids: object, skip_special: bool) -> str:
    if not isinstance(ids, list) or len(ids) > MAX_CHARACTERS:
        raise InvalidInput(f"send a list of at most {MAX_CHARACTERS:,} token ids")
    for id in ids:  # The library would leave out an unknown id without a word.
        if not (type(id) is int and 0 <= id <= _MAX_ID and backend.id_to_token(id) is not None):
            raise InvalidInput(f"this model's tokenizer has no token with the id {str(id)[:40]}")
    return str(backend.decode(ids, skip_special_tokens=skip_special))


@contextmanager
def _whole_texts(backend: Any) -> Iterator[None]:
    """Keep the tokenizer from truncating and padding for a while."""
    truncation, padding = backend.truncation, backend.padding
    backend.no_truncation()
    backend.no_padding()
    try:
        yield
    finally:
        if truncation:
            backend.enable_truncation(**truncation)
        if padding:
            backend.enable_padding(**padding)
