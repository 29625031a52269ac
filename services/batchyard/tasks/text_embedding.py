"""`feature-extraction` for sentence-transformers checkpoints and plain text encoders."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Request
from batchyard.tasks import sentence_config
from batchyard.tasks.builtin import BuiltinProcessor, check_names, choice, flag
from batchyard.tasks.network_model import NetworkModel
from batchyard.tasks.texts import Tokenizer, read_text
from batchyard.tasks.vectors import unit

_UNSTATED_LIMIT = 8192
"""For a checkpoint that names no limit at all: attention's memory grows with the square of the length."""


class TextEmbeddingProcessor(BuiltinProcessor):
    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._config = sentence_config.read(context.path)

    def warm(self) -> None:
        self._tokenizer("warm")

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        config, parameters = self._config, request.parameters
        text = read_text(request.inputs)
        check_names(parameters, ("normalize", "truncate", "prompt_name"))
        flag(parameters, "normalize")
        prompt_name = choice(parameters, "prompt_name", config.prompts) or config.default_prompt
        prompt = config.prompts.get(prompt_name or "", "")
        ids = self._tokenizer.for_request(request, self._cased(prompt + text))
        tensors = {"input_ids": np.array(ids, np.int32)}
        if not config.pools_prompt:
            tensors["prompt_length"] = np.array(self._prompt_length(prompt), np.int32)
        return tensors

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        vector, dimensions = outputs["embedding"], self._config.dimensions
        normalize = request.parameters.get("normalize")
        if normalize is None and self._config.normalizes:
            return unit(vector)[:dimensions].tolist()  # the library's order, which leaves a cut vector short
        return (unit(vector[:dimensions]) if normalize else vector[:dimensions]).tolist()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        config = self._config
        tokenizer = Tokenizer(config.encoder, config.max_length, self.trusted)
        tokenizer.limit = min(tokenizer.limit, config.positions or config.max_length or _UNSTATED_LIMIT)
        return tokenizer

    def _cased(self, text: str) -> str:
        return text.lower() if self._config.lower_case else text

    def _prompt_length(self, prompt: str) -> int:
        if not prompt:
            return 0
        ids, _ = self._tokenizer(self._cased(prompt))
        return len(ids) - (ids[-1] in self._tokenizer.special_ids)  # an end marker belongs to the text


class TextEmbeddingModel(NetworkModel):
    networks = "batchyard.tasks.networks.sentence"
    unused = ("classifier.", "pre_classifier.", "score.", "qa_outputs.")

    @staticmethod
    def transformer(path: Path) -> Path:
        return sentence_config.read(path).encoder
