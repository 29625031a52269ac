"""`token-classification`: finds names, parts of speech and the like, with their positions in the text."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Request
from batchyard.engines.interface import Tensors
from batchyard.errors import InvalidInput, LoadError
from batchyard.tasks.base.batching import Rows, join_rows
from batchyard.tasks.base.labels import Labels, softmax
from batchyard.tasks.base.parameters import check_names, read_choice, read_count, read_flag, read_strings
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.known_keys import known
from batchyard.tasks.descriptor import TEXT, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text import entities
from batchyard.tasks.text.classification import TextClassificationModel
from batchyard.tasks.text.entities import Token
from batchyard.tasks.text.processor import TextProcessor

TASK = Task(
    name="token-classification",
    architecture="ForTokenClassification",
    implementations=(
        Implementation(
            "text.token_classification:TokenClassificationProcessor",
            "text.token_classification:TokenClassificationModel",
            families=("text",),
        ),
        Implementation(
            "text.token_library:LibraryTokenProcessor",
            "text.token_library:LibraryTokenModel",
            families=("text",),
        ),
    ),
    inputs=(TEXT,),
    answer="spans",
    sample=SampleRequest("Ada Lovelace lived in London"),
    comparison="spans",
)

MAX_CHARACTERS = 100_000
"""The most characters in a text that is read in overlapping windows."""

_TYPED_MARKERS = ("XLNetTokenizer", "FunnelTokenizer")
"""These tokenizers give even a single text a second token type, and the fast path sends only ids."""


class TokenClassificationProcessor(TextProcessor):
    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._labels = Labels(context.path)

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        return super().objection(path, trusted) or _tokenizer_objection(path)

    def warm(self) -> None:
        _ = self._decoder

    def encode(self, request: Request, **details: bool) -> tuple[str, Any]:
        """Check a request, and return its text and the encoding of its windows."""
        parameters, text = request.parameters, read_text(request.inputs)
        check_names(parameters, ("aggregation_strategy", "ignore_labels", "stride", "truncate"))
        read_choice(parameters, "aggregation_strategy", entities.STRATEGIES)
        read_strings(parameters, "ignore_labels", may_be_empty=True)
        read_flag(parameters, "truncate")
        if (stride := read_count(parameters, "stride", minimum=0)) is None:
            from_start = Request(text, parameters | {"truncation_direction": "right"}, request.state)
            return text, self.tokenizer.encoding_for(from_start, text, **details)
        return text, self._in_windows(text, stride, details)

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        text, encoding = self.encode(request, return_offsets_mapping=True, return_special_tokens_mask=True)
        rows = encoding["input_ids"]
        request.state["windows"] = [self._tokens(text, encoding, row) for row in range(len(rows))]
        request.state["lengths"], request.state["decoder"] = list(map(len, rows)), self._decoder
        return join_rows("input_ids", rows) if rows[1:] else {"input_ids": np.array(rows[0], np.int32)}

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        state, parameters = request.state, request.parameters
        strategy = parameters.get("aggregation_strategy") or "simple"
        ignored = ["O"] if parameters.get("ignore_labels") is None else parameters["ignore_labels"]
        scores = np.split(softmax(outputs["logits"].astype(np.float64)), np.cumsum(state["lengths"])[:-1])
        found = [
            entity
            for tokens, rows in zip(state["windows"], scores, strict=True)
            for entity in entities.find([Token(*each) for each in tokens], rows, self._labels, strategy)
            if entity.label not in ignored
        ]
        decode = _read_decoder(state["decoder"])
        return [
            {"entity": each.label, "index": each.index, "word": each.pieces[0], **each.span}
            if strategy == "none"
            else {"entity_group": each.label, "word": decode(each.pieces), **each.span}
            for each in (entities.without_overlaps(found) if len(scores) > 1 else found)
        ]

    @cached_property
    def _decoder(self) -> str:
        """The tokenizer's decoder as JSON. Each item carries it, because postprocess has no tokenizer."""
        backend = getattr(self.tokenizer.library, "backend_tokenizer", None)
        if backend is None:
            raise LoadError(
                "the checkpoint's tokenizer cannot tell where its tokens lie: give it a tokenizer.json"
            )
        return str(backend.decoder.__getstate__().decode()) if backend.decoder else "null"

    def _in_windows(self, text: str, stride: int, details: Mapping[str, bool]) -> Any:
        """Encode the whole text as windows that overlap by `stride` tokens."""
        max_stride = self.tokenizer.limit // 2
        if stride > max_stride:
            raise InvalidInput(f"stride must be a whole number of tokens, from 0 to {max_stride}")
        if len(text) > MAX_CHARACTERS:
            raise InvalidInput(
                f"with a stride, a text may have {MAX_CHARACTERS:,} characters: send it in parts"
            )
        self.tokenizer.library.truncation_side = "right"
        truncation = {"truncation": True, "max_length": self.tokenizer.limit, "stride": stride}
        encoding = self.tokenizer.encode([text], return_overflowing_tokens=True, **truncation, **details)
        for ids in filter(None, encoding["input_ids"]):
            self.tokenizer.refuse_unknown(ids)
        return encoding

    def _tokens(self, text: str, encoding: Any, row: int) -> list[Token]:
        """Return the tokens of one window, without its special tokens."""
        library, ids = self.tokenizer.library, encoding["input_ids"][row]
        marks_pieces = bool(getattr(library.backend_tokenizer.model, "continuing_subword_prefix", None))
        pieces = zip(encoding.tokens(row), encoding["offset_mapping"][row], strict=True)
        tokens = []
        for index, (piece, (start, end)) in enumerate(pieces):
            if encoding["special_tokens_mask"][row][index]:
                continue
            is_joined = start > 0 and " " not in text[start - 1 : start + 1]
            continues = len(piece) != end - start if marks_pieces else is_joined
            if ids[index] == library.unk_token_id:
                piece, continues = text[start:end], False
            tokens.append(Token(index, piece, start, end, continues))
        return tokens


class TokenClassificationModel(TextClassificationModel):
    networks = "batchyard.tasks.networks.token_classifier"

    def run(self, rows: Rows) -> list[Tensors]:
        """Return each row's outputs for its own tokens, without those for its padding."""
        padded: Sequence[Tensors] = super().run(rows)
        return [
            {name: tensor[: len(row["input_ids"])] for name, tensor in each.items()}
            for row, each in zip(rows, padded, strict=True)
        ]


def _tokenizer_objection(path: Path) -> str | None:
    config = read_config(path / "config.json")
    stated = (config | read_config(path / "tokenizer_config.json", required=False)).get("tokenizer_class")
    # A model type's default tokenizer is named after it.
    name = str(stated or f"{config.get('model_type')}Tokenizer").removesuffix("Fast")
    unsupported = {each.lower() for each in (*known("tokenizers_without_offsets"), *_TYPED_MARKERS)}
    is_unsupported = name.lower().replace("_", "").replace("-", "") in unsupported
    return f"the fast path cannot label the tokens of a {name}" if is_unsupported else None


@lru_cache(8)
def _read_decoder(text: str) -> Any:
    """Return a function that joins tokens into text, from a decoder's JSON."""
    import tokenizers

    shell = {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}, "decoder": json.loads(text)}
    decoder = tokenizers.Tokenizer.from_str(json.dumps(shell)).decoder
    return decoder.decode if decoder else " ".join
