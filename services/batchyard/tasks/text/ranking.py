"""`text-ranking`: scores how relevant a document is to a query, with a cross-encoder."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from batchyard.authoring import Context, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import ModelError
from batchyard.tasks.base import labels
from batchyard.tasks.base.parameters import check_names, read_choice, read_count
from batchyard.tasks.checkpoints import sentence_support
from batchyard.tasks.checkpoints.sentence_modules import read_settings
from batchyard.tasks.descriptor import TEXT_PAIR, Implementation, SampleRequest, Task
from batchyard.tasks.text.classification import TextClassificationProcessor, read_pair
from batchyard.tasks.text.library.model import SentenceLibraryModel
from batchyard.tasks.text.library.processor import SentenceLibraryProcessor
from batchyard.tasks.text.prompts import read_prompt
from batchyard.tasks.text.tokenizer import TRUNCATION_PARAMETERS

TASK = Task(
    name="text-ranking",
    implementations=(
        Implementation(
            "text.ranking:RankingProcessor",
            "text.classification:TextClassificationModel",
            families=("sentence-transformers", "text"),
        ),
        Implementation(
            "text.ranking:LibraryRankingProcessor",
            "text.ranking:LibraryRankingModel",
            families=("sentence-transformers", "text"),
        ),
    ),
    inputs=(TEXT_PAIR,),
    answer="score",
    sample=SampleRequest({"text": "What purrs?", "text_pair": "Cats purr."}),
    comparison="ranking",
)

log = logging.getLogger(__name__)

_PARAMETERS = ("function_to_apply", "max_tokens_per_doc")


class RankingProcessor(TextClassificationProcessor):
    takes_prompts: ClassVar[bool] = True

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._settings = read_settings(context.path, "CrossEncoder", context.options.get("prompts") or {})

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        return next(sentence_support.reranker_objections(path), None) or super().objection(path, trusted)

    def warm(self) -> None:
        super().warm()
        _report_identity(self.context.path)

    def read_texts(self, request: Request) -> list[str]:
        parameters = request.parameters
        check_names(parameters, (*_PARAMETERS, *TRUNCATION_PARAMETERS, "prompt_name"))
        _check(parameters)
        prompt = self.prompt(parameters)
        query, document = read_pair(request.inputs)
        if max_tokens := read_count(parameters, "max_tokens_per_doc"):
            document = self.tokenizer.first_tokens(document, max_tokens)
        return [prompt + query, document]

    def answers(self, logits: Sequence[NDArray[Any]], parameters: Mapping[str, Any]) -> Any:
        return _scores(logits, parameters)

    def prompt(self, parameters: Mapping[str, Any]) -> str:
        return read_prompt(parameters, self._settings)


class LibraryRankingProcessor(SentenceLibraryProcessor):
    library_class = "CrossEncoder"
    parameters = _PARAMETERS

    def warm(self) -> None:
        _report_identity(self.context.path)

    def read_texts(self, request: Request) -> list[str]:
        _check(request.parameters)
        return read_pair(request.inputs)

    def answer(self, outputs: Mapping[str, NDArray[Any]], parameters: Mapping[str, Any]) -> Any:
        if "activated" in outputs and not parameters.get("function_to_apply"):
            return float(outputs["activated"][-1])
        return _scores([outputs["logits"]], parameters)[0]


class LibraryRankingModel(SentenceLibraryModel):
    """Returns the logits, and the output of the checkpoint's activation if that is an unusual one."""

    library_class = "CrossEncoder"
    texts_per_row = 2

    def load(self, engine_config: EngineConfig, dtype: Any) -> Any:
        self._has_own_activation = sentence_support.has_own_activation(engine_config.recipe.path)
        return super().load(engine_config, dtype)

    def call(self, inputs: list[Any], route: object, **arguments: Any) -> list[Tensors]:
        import torch

        found = self.network.predict(
            inputs, activation_fn=torch.nn.Identity(), convert_to_tensor=True, **arguments
        )
        if found.ndim > 2:
            raise ModelError(f"the model gives a pair an array of shape {found.shape[1:]}, and not a score")
        outputs = {"logits": found.reshape(len(inputs), -1).float().cpu()}
        if self._has_own_activation:
            with torch.inference_mode():
                outputs["activated"] = self.network.activation_fn(outputs["logits"].clone())
        return [{name: each[at].numpy() for name, each in outputs.items()} for at in range(len(inputs))]


def _report_identity(path: Path) -> None:
    if sentence_support.has_identity_activation(path):
        log.warning(
            "the reranker in %s names Identity as its activation, so sentence-transformers returns logits."
            " Scores here are between 0 and 1 unless function_to_apply is none",
            path,
        )


def _check(parameters: Mapping[str, Any]) -> None:
    read_choice(parameters, "function_to_apply", ("sigmoid", "none"))
    read_count(parameters, "max_tokens_per_doc")


def _scores(rows: Sequence[NDArray[Any]], parameters: Mapping[str, Any]) -> Any:
    logits = np.array(rows, np.float64)
    # With several labels, the last one means relevant. These are the log-odds that softmax gives it.
    odds = logits[:, -1] - (np.logaddexp.reduce(logits[:, :-1], axis=1) if logits.shape[1] > 1 else 0)
    return labels.FUNCTIONS[parameters.get("function_to_apply") or "sigmoid"](odds).tolist()
