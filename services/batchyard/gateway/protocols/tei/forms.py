"""The bodies that the routes take. Each knows which models it fits, its items, and its answer's form."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from batchyard.errors import InvalidInput, MalformedRequest, ModelError
from batchyard.gateway.http.pieces import Piece
from batchyard.gateway.parsing import bodies
from batchyard.gateway.protocols.dense_vectors import replacing_default_prompt, write_vector
from batchyard.gateway.protocols.json_slices import join_as_list
from batchyard.gateway.protocols.tei import abilities
from batchyard.gateway.protocols.tei.abilities import Ability
from batchyard.gateway.requests import InferenceResult
from batchyard.messages import ServedModel
from batchyard.settings import Settings
from batchyard.tasks.text.modes import MODE, TextMode

Parameters = dict[str, Any]
Direction = Literal["left", "right", "Left", "Right"]
PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
TextsOrIds = str | list[str | int | list[int]]


class TeiForm(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The base class of the bodies. A field that is None leaves the choice to the model's `parameters`."""

    example: ClassVar[Parameters] = {"inputs": ["What purrs?", "Cats purr."]}
    needs: ClassVar[Ability]

    model: str | None = None
    """At the root, this names the model. Under `/tei/NAME`, the URL decides."""
    options: Any = None
    """This is ignored. Hugging Face's older clients ask here to wait for a load and to use no cache."""

    @classmethod
    def parse(cls, body: bytes, content_type: str, settings: Settings) -> Self:
        usage = f"send {msgspec.json.encode(cls.example).decode()}"
        parsed: Self = bodies.parse_json(body, content_type, _decoder(cls), usage, settings)
        return parsed

    def ability(self) -> Ability:
        """Return what a model must be able to do for this body."""
        return self.needs

    def items(self) -> Sequence[object]:
        """Return the inputs of the model. Raises MalformedRequest."""
        raise NotImplementedError

    def parameters_for(self, model: ServedModel) -> Parameters:
        raise NotImplementedError

    def write(self, result: InferenceResult) -> Iterator[Piece]:
        """Yield the response's body. Most routes list the model's answers as they are."""
        return join_as_list([memoryview(reply.answer)] for reply in result.replies)


class EmbedSparseForm(TeiForm, kw_only=True):
    needs = abilities.EMBED_SPARSE

    inputs: TextsOrIds
    truncate: bool | None = None
    truncation_direction: Direction | None = None
    prompt_name: str | None = None

    def items(self) -> Sequence[object]:
        return _texts(self.inputs)

    def parameters_for(self, model: ServedModel) -> Parameters:
        return _truncation(self, model) | _prompt(self.prompt_name, model)


class EmbedAllForm(EmbedSparseForm, kw_only=True):
    needs = abilities.EMBED_TOKENS

    def parameters_for(self, model: ServedModel) -> Parameters:
        mode = {} if model.task == abilities.MULTI_VECTOR else {MODE: TextMode.PER_TOKEN}
        return super().parameters_for(model) | mode


class EmbedForm(EmbedSparseForm, kw_only=True):
    needs = abilities.EMBED

    normalize: bool | None = None
    dimensions: PositiveInt | None = None
    encoding_format: Literal["float"] | None = None
    """`InferenceClient` may send this."""

    def parameters_for(self, model: ServedModel) -> Parameters:
        given = super().parameters_for(model)
        if not model.is_custom:
            return given | _given(normalize=self._normalizes(model), dimensions=self.dimensions)
        if self.dimensions and not self._normalizes(model):
            raise InvalidInput("a custom model's vectors take 'dimensions' only if 'normalize' is true")
        return given

    def write(self, result: InferenceResult) -> Iterator[Piece]:
        model, normalizes = result.model, self._normalizes(result.model)
        return join_as_list(
            _vector(each.answer, model, normalizes, self.dimensions) for each in result.replies
        )

    def _normalizes(self, model: ServedModel) -> bool:
        return model.parameters.get("normalize") is not False if self.normalize is None else self.normalize


class ComparedSentences(msgspec.Struct, forbid_unknown_fields=True):
    source_sentence: str
    sentences: list[str]


class SimilarityParameters(msgspec.Struct, forbid_unknown_fields=True):
    truncate: bool | None = None
    truncation_direction: Direction | None = None
    prompt_name: str | None = None


class SimilarityForm(TeiForm, kw_only=True):
    """Embeds each sentence, since the score is a cosine whatever measure the checkpoint names."""

    example = {"inputs": {"source_sentence": "What purrs?", "sentences": ["Cats purr.", "Dogs bark."]}}
    needs = abilities.EMBED

    inputs: ComparedSentences
    parameters: SimilarityParameters | None = None

    def items(self) -> Sequence[object]:
        if not self.inputs.sentences:
            raise MalformedRequest("'sentences' is an empty list: send at least one text")
        return [self.inputs.source_sentence, *self.inputs.sentences]

    def parameters_for(self, model: ServedModel) -> Parameters:
        given = self.parameters or SimilarityParameters()
        of_unit_length = {} if model.is_custom else {"normalize": True}
        return _truncation(given, model) | _prompt(given.prompt_name, model) | of_unit_length

    def write(self, result: InferenceResult) -> Iterator[Piece]:
        texts = (b"".join(_vector(reply.answer, result.model, normalizes=True)) for reply in result.replies)
        vectors = (msgspec.json.decode(text, type=list[float]) for text in texts)
        source = next(vectors)
        yield from join_as_list([msgspec.json.encode(_dot_product(source, each))] for each in vectors)


class ScoredLabel(msgspec.Struct):
    score: float
    label: str


class PredictForm(TeiForm, kw_only=True):
    """Asks for logits, since this API's scores do not depend on the checkpoint's `problem_type`."""

    example = {"inputs": [["Cats purr."], ["What purrs?", "Cats purr."]]}

    inputs: str | list[str | list[str]]
    """A text, a pair as a list of two, or a batch as a list of lists."""
    truncate: bool | None = None
    truncation_direction: Direction | None = None
    raw_scores: bool | None = None

    def ability(self) -> Ability:
        return abilities.SCORE_PAIRS if all(len(each) == 2 for each in self._rows()) else abilities.LABEL

    def items(self) -> Sequence[object]:
        return [{"text": row[0], "text_pair": row[1]} if row[1:] else row[0] for row in self._rows()]

    def parameters_for(self, model: ServedModel) -> Parameters:
        every_label = {"top_k": None} if "top_k" in model.parameters else {}
        return _truncation(self, model) | {"function_to_apply": "none"} | every_label

    def write(self, result: InferenceResult) -> Iterator[Piece]:
        answers = (msgspec.json.encode(self._scores(reply.answer)) for reply in result.replies)
        return join_as_list([each] for each in answers) if self._is_batch() else answers

    def _is_batch(self) -> bool:
        return isinstance(self.inputs, list) and any(isinstance(each, list) for each in self.inputs)

    def _rows(self) -> Sequence[Sequence[object]]:
        if isinstance(self.inputs, str):
            return [[self.inputs]]
        rows: Sequence[Sequence[object]] = self.inputs if self._is_batch() else [self.inputs]
        if not all(isinstance(row, list) and len(row) in (1, 2) for row in rows):
            raise MalformedRequest(
                "'inputs' must be a text, a pair as a list of two texts, or a batch in which each text or"
                ' pair is a list of its own: [["one text"], ["a pair", "of texts"]]'
            )
        return rows

    def _scores(self, answer: bytes) -> list[ScoredLabel]:
        """Apply a softmax to several logits, which come best first, and a sigmoid to one."""
        found: float | list[ScoredLabel] = _logits.decode(answer)
        labels = found if isinstance(found, list) else [ScoredLabel(found, RERANKER_LABEL)]
        if self.raw_scores:
            return labels
        rivals = [each.score for each in labels] + ([] if labels[1:] else [0])
        highest = max(rivals)
        total = sum(math.exp(each - highest) for each in rivals)
        return [ScoredLabel(math.exp(each.score - highest) / total, each.label) for each in labels]


class PipelineParameters(msgspec.Struct, forbid_unknown_fields=True):
    top_k: PositiveInt | None = None
    function_to_apply: str | None = None


class ClassificationForm(TeiForm, kw_only=True):
    """What `InferenceClient.text_classification` sends to a base URL. It expects a pipeline's answer."""

    example = {"inputs": "Cats purr.", "parameters": {"top_k": 1}}
    needs = abilities.LABEL

    inputs: str | list[str]
    parameters: PipelineParameters

    def items(self) -> Sequence[object]:
        return _texts(self.inputs)

    def parameters_for(self, model: ServedModel) -> Parameters:
        return _given(**msgspec.structs.asdict(self.parameters))


class TokenizeForm(TeiForm, kw_only=True):
    needs = abilities.TOKENIZE

    inputs: str | list[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None

    def items(self) -> Sequence[object]:
        return _texts(self.inputs)

    def parameters_for(self, model: ServedModel) -> Parameters:
        own = {MODE: TextMode.TOKENIZE, "add_special_tokens": self.add_special_tokens}
        return own | _prompt(self.prompt_name, model)


class DecodeForm(TeiForm, kw_only=True):
    example = {"ids": [[101, 8870, 102]]}
    needs = abilities.TOKENIZE

    ids: list[int | list[int]]
    skip_special_tokens: bool = True

    def items(self) -> Sequence[object]:
        kinds = set(map(type, self.ids))
        if len(kinds) != 1:
            raise MalformedRequest(
                "'ids' must be a list of token ids, or a list of such lists, and not empty"
            )
        return self.ids if list in kinds else [self.ids]

    def parameters_for(self, model: ServedModel) -> Parameters:
        return {MODE: TextMode.DECODE, "skip_special_tokens": self.skip_special_tokens}


RERANKER_LABEL = "LABEL_0"
"""The name of a reranker's one score."""

_logits: msgspec.json.Decoder[Any] = msgspec.json.Decoder(float | list[ScoredLabel])


@cache
def _decoder(form: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(form)


def _texts(inputs: str | Sequence[object]) -> Sequence[object]:
    if isinstance(inputs, str):
        return [inputs]
    if not inputs:
        raise MalformedRequest("'inputs' is an empty list: send at least one text")
    if not all(isinstance(each, str) for each in inputs):
        raise MalformedRequest(
            "'inputs' holds token ids, which are not supported: send text, as /decode gives"
        )
    return inputs


def _given(**parameters: object) -> Parameters:
    return {name: value for name, value in parameters.items() if value is not None}


def _prompt(name: str | None, model: ServedModel) -> Parameters:
    return replacing_default_prompt(_given(prompt_name=name), model)


def _truncation(
    fields: EmbedSparseForm | PredictForm | SimilarityParameters, model: ServedModel
) -> Parameters:
    """Drop the end of a long text by default, even if the checkpoint's tokenizer would drop its start."""
    usual = None if model.is_custom or "truncation_direction" in model.parameters else "right"
    return _given(truncate=fields.truncate, truncation_direction=fields.truncation_direction or usual)


def _vector(
    answer: bytes, model: ServedModel, normalizes: bool, dimensions: int | None = None
) -> Iterator[Piece]:
    """Write one vector. A built-in task has finished its own, and a custom model's is finished here."""
    if model.is_custom and normalizes:  # Shortening also normalises, even if it keeps every number.
        dimensions = dimensions or answer.count(b",") + 1
    return write_vector(answer, "float", dimensions, model)


def _dot_product(first: list[float], second: list[float]) -> float:
    if len(first) != len(second):
        raise ModelError("the model's vectors differ in length, so they cannot be compared")
    return float(sum(map(operator.mul, first, second)))
