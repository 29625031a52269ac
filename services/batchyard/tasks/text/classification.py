"""`text-classification`: gives the labels of a text, or of a pair of texts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import InvalidInput
from batchyard.tasks.base import labels
from batchyard.tasks.base.batching import READY_ANSWER, Rows
from batchyard.tasks.base.forward_model import ForwardModel
from batchyard.tasks.base.network_model import NetworkModel
from batchyard.tasks.base.parameters import check_names, read_choice
from batchyard.tasks.checkpoints.config import is_misled_by_padding, read_config
from batchyard.tasks.descriptor import TEXT, TEXT_PAIR, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text import inspection
from batchyard.tasks.text.modes import TextModelFacts
from batchyard.tasks.text.processor import TextProcessor
from batchyard.tasks.text.tokenizer import TRUNCATION_PARAMETERS

TASK = Task(
    name="text-classification",
    architecture="ForSequenceClassification",
    implementations=(
        Implementation(
            "text.classification:TextClassificationProcessor",
            "text.classification:TextClassificationModel",
            families=("text",),
        ),
        Implementation(
            "text.classification:LibraryTextClassificationProcessor",
            "text.classification:LibraryTextClassificationModel",
            families=("text",),
        ),
    ),
    inputs=(TEXT, TEXT_PAIR),
    answers_in_list=True,
    sample=SampleRequest("Hello, world"),
    other_samples=(SampleRequest({"text": "What purrs?", "text_pair": "Cats purr."}),),
    comparison="labels",
)

_PAIR = '{"text": "…", "text_pair": "…"}'
_IDS = ("input_ids", "token_type_ids")


class TextClassificationProcessor(TextProcessor):
    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._labels = labels.Labels(context.path)

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        return self.preprocess_block([request])[0]

    def preprocess_block(self, requests: Sequence[Request]) -> list[Tensors]:
        if not inspection.is_asked_for(parameters := requests[0].parameters):
            return self.encode(requests)
        library, prompt = self.tokenizer.library, self.prompt(parameters)
        facts = TextModelFacts(self.tokenizer.limit, labels=self._labels.names())
        return [inspection.answer(each.inputs, parameters, library, facts, prompt) for each in requests]

    def encode(self, requests: Sequence[Request]) -> list[Tensors]:
        encodings = self.tokenizer.encodings_for_each(requests, list(map(self.read_texts, requests)))
        return [{name: np.array(each[name], np.int32) for name in _IDS if name in each} for each in encodings]

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        return self.postprocess_block(request.parameters, [dict(outputs)])[0]

    def postprocess_block(self, parameters: Mapping[str, Any], outputs: Sequence[Tensors]) -> Sequence[Any]:
        if READY_ANSWER in outputs[0]:
            return list(map(inspection.read_answer, outputs))
        return self.answers([each["logits"] for each in outputs], parameters)

    def answers(self, logits: Sequence[NDArray[Any]], parameters: Mapping[str, Any]) -> Sequence[Any]:
        return self._labels.rank_rows(np.stack(logits), parameters, default_top_k=None)

    def prompt(self, parameters: Mapping[str, Any]) -> str:
        """Return the prompt that the request asks for. A classifier has none."""
        return read_choice(parameters, "prompt_name", ()) or ""

    def read_texts(self, request: Request) -> list[str]:
        """Check a request's parameters, and return its text or its pair of texts."""
        check_names(request.parameters, (*labels.PARAMETERS, *TRUNCATION_PARAMETERS))
        labels.check(request.parameters)
        sent = request.inputs
        texts = read_pair(sent) if isinstance(sent, dict | list) else [read_text(sent)]
        return texts if texts[-1] else texts[:1]  # The pipeline takes an empty second text for none.


class TextClassificationModel(NetworkModel):
    networks = "batchyard.tasks.networks.text_classifier"

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        super().__init__(engine_config, fixed_size)
        config = read_config(engine_config.recipe.path / "config.json")
        self._end_token = config.get("eos_token_id") if config.get("is_encoder_decoder") else None
        if is_misled_by_padding(config):
            self.limits = replace(self.limits, padding=0)

    def run(self, rows: Rows) -> list[Tensors]:
        """Group the rows by their number of end tokens, which BART needs to be equal within a call.

        A pair has more end tokens than a single text.
        """
        if self._end_token is None:
            return super().run(rows)
        ends = [int((row["input_ids"] == self._end_token).sum()) for row in rows]
        answers = {}
        for count in set(ends):
            alike = [row for row, row_count in zip(rows, ends, strict=True) if row_count == count]
            answers[count] = iter(super().run(alike))
        return [next(answers[count]) for count in ends]


class LibraryTextClassificationProcessor(TextClassificationProcessor):
    """Keeps every tensor that the tokenizer gives."""

    def encode(self, requests: Sequence[Request]) -> list[Tensors]:
        encodings = [self.tokenizer.encoding_for(each, *self.read_texts(each)) for each in requests]
        return [{name: np.array(rows[0]) for name, rows in each.items()} for each in encodings]


class LibraryTextClassificationModel(ForwardModel):
    auto_class = "AutoModelForSequenceClassification"


def read_pair(sent: object) -> list[str]:
    if isinstance(sent, dict) and sent.keys() == {"text", "text_pair"}:
        sent = [sent["text"], sent["text_pair"]]
    if not (isinstance(sent, list) and len(sent) == 2 and all(isinstance(each, str) for each in sent)):
        raise InvalidInput(f'send a pair of texts as {{"inputs": {_PAIR}}}')
    return sent
