"""Decides which route a body stands for, when it is sent to the base URL itself.

A server of text-embeddings-inference has one model, whose kind decides. The root may have several models
here, so there the body's fields narrow the choice first.
"""

from typing import NamedTuple, Self

import msgspec

from batchyard.gateway.parsing import bodies
from batchyard.gateway.protocols.tei import abilities, forms
from batchyard.gateway.protocols.tei.abilities import Ability
from batchyard.gateway.protocols.tei.forms import TeiForm
from batchyard.messages import ServedModel
from batchyard.settings import Settings

_USAGE = 'send {"inputs": ["…"]}, or to a reranker {"query": "…", "texts": ["…"]}'
_FORMS_BY_TASK: dict[str | None, type[TeiForm]] = {
    abilities.SPARSE: forms.EmbedSparseForm,
    abilities.MULTI_VECTOR: forms.EmbedAllForm,
    abilities.CLASSIFICATION: forms.PredictForm,
}


class _Outline(msgspec.Struct):
    """The fields that tell the forms apart. Most are left as JSON, which is empty if the field is absent."""

    model: str | None = None
    inputs: msgspec.Raw = msgspec.Raw()
    query: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    normalize: msgspec.Raw = msgspec.Raw()
    dimensions: msgspec.Raw = msgspec.Raw()
    raw_scores: msgspec.Raw = msgspec.Raw()

    @property
    def compares_sentences(self) -> bool:
        return bytes(memoryview(self.inputs)[:1]) == b"{"


_outlines = msgspec.json.Decoder(_Outline)


class BaseUrlBody(NamedTuple):
    """A body whose form is not known until its model is."""

    body: bytes
    content_type: str
    outline: _Outline

    @classmethod
    def parse(cls, body: bytes, content_type: str, settings: Settings) -> Self:
        return cls(body, content_type, bodies.parse_json(body, content_type, _outlines, _USAGE, settings))

    def ability(self) -> Ability:
        outline = self.outline
        if outline.query:
            return abilities.RERANK
        if outline.compares_sentences or outline.normalize or outline.dimensions:
            return abilities.EMBED
        return abilities.LABEL if outline.parameters or outline.raw_scores else abilities.ANSWER_TEXT

    def is_for_rerank(self, model: ServedModel) -> bool:
        return bool(self.outline.query) or abilities.RERANK.is_had_by(model)

    def form_for(self, model: ServedModel) -> type[TeiForm]:
        if self.outline.compares_sentences:
            return forms.SimilarityForm
        if self.outline.parameters and model.task == abilities.CLASSIFICATION:
            return forms.ClassificationForm
        return _FORMS_BY_TASK.get(model.task, forms.EmbedForm)
