"""`feature-extraction`: turns a text into a vector, with sentence-transformers or a plain text encoder."""

from collections.abc import Mapping, Sequence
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
from batchyard.tasks.base.batching import LENGTHS, PER_TOKEN, READY_ANSWER, join_rows
from batchyard.tasks.base.parameters import check_names, read_choice
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints import sentence_config, sentence_support
from batchyard.tasks.checkpoints.parts import require_files
from batchyard.tasks.checkpoints.sentence_modules import SentenceSettings, read_settings
from batchyard.tasks.descriptor import IMAGE_WITH_LABELS, SENTENCES, TEXT, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text import inspection, similarity
from batchyard.tasks.text.library.model import SentenceLibraryModel
from batchyard.tasks.text.library.processor import SentenceLibraryProcessor
from batchyard.tasks.text.modes import MODE, TextMode, TextModelFacts
from batchyard.tasks.text.prompts import read_prompt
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
        if MODE in request.parameters:
            return self._preprocess_in_mode(request)
        compared = similarity.read_texts(request.inputs)
        texts = compared or [read_text(request.inputs)]
        rows, shared = self._tokenize([request] * len(texts), texts)
        return (
            join_rows("input_ids", rows) if compared else {"input_ids": np.array(rows[0], np.int32)}
        ) | shared

    def preprocess_block(self, requests: Sequence[Request]) -> list[Tensors] | None:
        if MODE in requests[0].parameters:
            return None
        rows, shared = self._tokenize(requests, [read_text(each.inputs) for each in requests])
        return [{"input_ids": np.array(row, np.int32), **shared} for row in rows]

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        if MODE in request.parameters:
            return inspection.read_answer(outputs) if READY_ANSWER in outputs else outputs["embedding"]
        finished = self._finish(outputs["embedding"], request.parameters)
        return finished if finished.ndim == 1 else similarity.compare(finished, self._settings.similarity)

    def postprocess_block(self, parameters: Mapping[str, Any], outputs: Sequence[Tensors]) -> Any:
        if MODE in parameters:
            return None
        stacked = np.stack([each["embedding"] for each in outputs])
        return list(self._finish(stacked, parameters)) if stacked.ndim == 2 else None

    def _preprocess_in_mode(self, request: Request) -> Tensors:
        parameters, tokenizer = request.parameters, self._tokenizer
        read_choice(parameters, MODE, list(TextMode))
        prompt = read_prompt(parameters, self._settings)
        if inspection.is_asked_for(parameters):
            facts = TextModelFacts(tokenizer.limit, self._config.pooling)
            return inspection.answer(request.inputs, parameters, tokenizer.library, facts, prompt)
        ids = tokenizer.ids_for(request, prompt + read_text(request.inputs))
        return join_rows("input_ids", [ids]) | {PER_TOKEN: np.array(True)}

    def _tokenize(self, requests: Sequence[Request], texts: Sequence[str]) -> tuple[list[list[int]], Tensors]:
        """Return the ids of each request's text, and the tensors that are the same for all of them."""
        parameters = requests[0].parameters
        check_names(parameters, (*vectors.PARAMETERS, *TRUNCATION_PARAMETERS, "prompt_name", "input_type"))
        vectors.check(parameters)
        prompt = read_prompt(parameters, self._settings)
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


class LibraryEmbeddingProcessor(SentenceLibraryProcessor):
    library_class = "SentenceTransformer"
    parameters = (*vectors.PARAMETERS, "input_type")
    modes = tuple(TextMode)

    def check(self, parameters: Mapping[str, Any]) -> None:
        super().check(parameters)
        vectors.check(parameters)

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        if MODE in request.parameters or not (compared := similarity.read_texts(request.inputs)):
            return super().preprocess(request)
        tensors = self.pack(request, compared)
        return tensors | {LENGTHS: tensors["sizes"]}

    def answer(self, outputs: Mapping[str, NDArray[Any]], parameters: Mapping[str, Any]) -> Any:
        if MODE in parameters:
            return outputs["embedding"]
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
        if arguments.get("output_value"):
            each_text = self.network.encode(inputs, **arguments)
            return [{"embedding": each.float().cpu().numpy()} for each in each_text]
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
