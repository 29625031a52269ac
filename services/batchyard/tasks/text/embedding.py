"""`feature-extraction`: turns a text into a vector, with sentence-transformers or a plain text encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import InvalidInput, ModelError
from batchyard.tasks.base import vectors
from batchyard.tasks.base.batching import LENGTHS, join_rows
from batchyard.tasks.base.network_model import NetworkModel
from batchyard.tasks.base.parameters import check_names, read_choice
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints import sentence_config, sentence_support
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.parts import require_files
from batchyard.tasks.checkpoints.sentence_architectures import has_own_class
from batchyard.tasks.checkpoints.sentence_modules import SentenceSettings, read_settings
from batchyard.tasks.descriptor import IMAGE_WITH_LABELS, SENTENCES, TEXT, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text import similarity
from batchyard.tasks.text.input_types import prompt_for_input_type
from batchyard.tasks.text.library.model import SentenceLibraryModel
from batchyard.tasks.text.library.processor import SentenceLibraryProcessor
from batchyard.tasks.text.tokenizer import TRUNCATION_PARAMETERS, Tokenizer, shared_tokenizer
from batchyard.tasks.vision.zero_shot import clip_implementations

if TYPE_CHECKING:
    from batchyard.tasks.text.library.route import Route

TASK = Task(
    name="feature-extraction",
    implementations=(
        similarity.FAST_EMBEDDER,
        Implementation(
            "vision.sentence_clip:SentenceClipProcessor",
            "vision.sentence_clip:LibrarySentenceClipModel",
            families=("sentence-transformers",),
            embeds=("text", "image"),
        ),
        similarity.LIBRARY_EMBEDDER,
        *clip_implementations("ClipProcessor", embeds=("text", "image")),
    ),
    inputs=(TEXT, SENTENCES, IMAGE_WITH_LABELS),
    sample=SampleRequest("Hello, world"),
    other_samples=(
        SampleRequest(file="photo.jpg"),
        SampleRequest(file="photo.jpg", parameters={"candidate_labels": ["cat", "dog"]}),
    ),
    comparison="vectors",
)


class TextEmbeddingProcessor(BuiltinProcessor):
    """Answers a text with its vector, and a `sentence-similarity` input with its scores."""

    takes_prompts: ClassVar[bool] = True

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._config = sentence_config.read(context.path)
        require_files("tokenizer", self._config.encoder)
        self._settings = read_settings(
            context.path, "SentenceTransformer", context.options.get("prompts") or {}
        )

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        found = next(sentence_support.embedder_objections(path, trusted), None)
        return found or super().objection(sentence_config.read(path).encoder, trusted)

    def warm(self) -> None:
        _ = self._tokenizer

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        compared = similarity.read_texts(request.inputs)
        texts = compared or [read_text(request.inputs)]
        rows, shared = self._tokenize([request] * len(texts), texts)
        return (
            join_rows("input_ids", rows) if compared else {"input_ids": np.array(rows[0], np.int32)}
        ) | shared

    def preprocess_block(self, requests: Sequence[Request]) -> list[Tensors]:
        rows, shared = self._tokenize(requests, [read_text(each.inputs) for each in requests])
        return [{"input_ids": np.array(row, np.int32), **shared} for row in rows]

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        finished = self._finish(outputs["embedding"], request.parameters)
        return finished if finished.ndim == 1 else similarity.compare(finished, self._settings.similarity)

    def postprocess_block(self, parameters: Mapping[str, Any], outputs: Sequence[Tensors]) -> Any:
        stacked = np.stack([each["embedding"] for each in outputs])
        return list(self._finish(stacked, parameters)) if stacked.ndim == 2 else None

    def _tokenize(self, requests: Sequence[Request], texts: Sequence[str]) -> tuple[list[list[int]], Tensors]:
        """Return the ids of each request's text, and the tensors that are the same for all of them."""
        settings, parameters = self._settings, requests[0].parameters
        check_names(parameters, (*vectors.PARAMETERS, *TRUNCATION_PARAMETERS, "prompt_name", "input_type"))
        vectors.check(parameters)
        prompt_name = read_choice(parameters, "prompt_name", settings.prompts) or settings.default_prompt
        prompt = settings.prompts.get(prompt_name or "", "")
        if (chosen := prompt_for_input_type(parameters, self._settings.prompts)) is not None:
            prompt = chosen
        rows = self._tokenizer.ids_for_each(requests, [prompt + text for text in texts])
        if self._config.pools_prompt:
            return rows, {}
        length = self._prompt_length(prompt)
        if min(map(len, rows)) <= length and {"cls", "max"} & set(self._config.pooling):
            raise InvalidInput("the text has no tokens after its prompt, so there is nothing to pool")
        return rows, {"prompt_length": np.array(length, np.int32)}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        config = self._config
        return shared_tokenizer(config.encoder, config.max_length, self.trusted, lower_case=config.lower_case)

    def _finish(self, vector: NDArray[Any], parameters: Mapping[str, Any]) -> NDArray[Any]:
        return _finish(vector, parameters, self._settings, self._config.normalizes)

    def _prompt_length(self, prompt: str) -> int:
        """Return how many leading tokens belong to the prompt, which the pooling leaves out."""
        if not prompt:
            return 0
        ids, _ = self._tokenizer(prompt)
        # A final special token belongs to the text.
        return len(ids) - (ids[-1] in self._tokenizer.special_ids)


class TextEmbeddingModel(NetworkModel):
    networks = "batchyard.tasks.networks.sentence_encoder"
    unused_weights = ("classifier.", "pre_classifier.", "score.", "qa_outputs.")

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        super().__init__(engine_config, fixed_size)
        config = read_config(self.transformer_folder(engine_config.recipe.path) / "config.json")
        if engine_config.recipe.trusted and has_own_class(config):
            self.limits = replace(self.limits, padding=0)

    @staticmethod
    def transformer_folder(path: Path) -> Path:
        return sentence_config.read(path).encoder


class LibraryEmbeddingProcessor(SentenceLibraryProcessor):
    library_class = "SentenceTransformer"
    parameters = (*vectors.PARAMETERS, "input_type")

    def check(self, parameters: Mapping[str, Any]) -> None:
        super().check(parameters)
        vectors.check(parameters)

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        compared = similarity.read_texts(request.inputs)
        tensors = self.pack(request, compared or [read_text(request.inputs)])
        return tensors | {LENGTHS: tensors["sizes"]} if compared else tensors

    def pack(self, request: Request, texts: Sequence[str]) -> Tensors:
        tensors = super().pack(request, texts)
        prompt = prompt_for_input_type(request.parameters, self.settings.prompts)
        return tensors if prompt is None else tensors | {"prompt": np.frombuffer(prompt.encode(), np.uint8)}

    def answer(self, outputs: Mapping[str, NDArray[Any]], parameters: Mapping[str, Any]) -> Any:
        finished = _finish(outputs["embedding"], parameters, self.settings, bool(outputs["normalizes"].all()))
        return finished if finished.ndim == 1 else similarity.compare(finished, self.settings.similarity)


class LibraryEmbeddingModel(SentenceLibraryModel):
    """Returns whole vectors, without a final Normalize, because a request may override both."""

    library_class = "SentenceTransformer"

    def load(self, engine_config: EngineConfig, dtype: Any) -> Any:
        network = super().load(engine_config, dtype)
        network.truncate_dim = None
        return network

    def call(self, inputs: list[Any], route: "Route", **arguments: Any) -> list[Tensors]:
        with route.skipping_final_normalize() as normalizes:
            found = self.network.encode(inputs, convert_to_tensor=True, **arguments).float().cpu().numpy()
        if found.ndim != 2:
            raise ModelError(
                f"the model gives a text an array of shape {found.shape[1:]}, and not one vector"
            )
        return [{"embedding": each, "normalizes": np.array(normalizes)} for each in found]


def _finish(
    vector: NDArray[Any], parameters: Mapping[str, Any], settings: SentenceSettings, normalizes: bool
) -> NDArray[Any]:
    if normalizes and parameters.get("normalize") is None and not parameters.get("dimensions"):
        # The library normalises first and shortens after, so its vector is less than unit length.
        return vectors.unit(vector)[..., : settings.dimensions]
    return vectors.finish(vector[..., : settings.dimensions], parameters, normalize=normalizes)
