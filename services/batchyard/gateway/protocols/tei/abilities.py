"""Says which models can do each job of the API."""

from collections.abc import Callable
from typing import NamedTuple

from batchyard.errors import InvalidInput
from batchyard.gateway.protocols.dense_vectors import claims_to_embed
from batchyard.gateway.protocols.rerank import can_rerank
from batchyard.messages import ServedModel

CLASSIFICATION, RANKING = "text-classification", "text-ranking"
SPARSE, MULTI_VECTOR = "sparse-embedding", "multi-vector-embedding"
_DENSE = ("feature-extraction", "sentence-similarity")


class Ability(NamedTuple):
    """A job that some models can do. The verb and the noun name it in errors, as in "embed" and "text"."""

    verb: str
    noun: str
    is_had_by: Callable[[ServedModel], bool]
    may_be_custom: bool = False
    """Whether a custom model that names no task is given the chance, if the caller names it."""

    def require_of(self, model: ServedModel) -> None:
        if not (self.is_had_by(model) or (self.may_be_custom and model.is_custom and model.task is None)):
            what = "it is a custom model" if model.is_custom else f"its task is {model.task}"
            raise InvalidInput(
                f"the model {model.name!r} does not {self.verb} {self.noun} on this route: {what},"
                f" so use POST /models/{model.name}"
            )


def _built_in(*tasks: str) -> Callable[[ServedModel], bool]:
    """Match the models that do these tasks with text alone. CLIP's tokenizer and encoder are out of reach."""
    return lambda model: model.task in tasks and not model.is_custom and "image" not in model.embeds


def _embeds_text(model: ServedModel) -> bool:
    return claims_to_embed(model, "text")


EMBED = Ability("embed", "texts", _embeds_text, may_be_custom=True)
EMBED_SPARSE = Ability("embed", "text as a sparse vector", _built_in(SPARSE))
EMBED_TOKENS = Ability("embed", "each token", _built_in(*_DENSE, MULTI_VECTOR))
LABEL = Ability("label", "texts", _built_in(CLASSIFICATION))
SCORE_PAIRS = Ability("score", "pairs", _built_in(CLASSIFICATION, RANKING))
RERANK = Ability("rerank", "texts", can_rerank)
TOKENIZE = Ability("tokenise", "text", _built_in(*_DENSE, SPARSE, MULTI_VECTOR, CLASSIFICATION, RANKING))

_built_in_for_text = _built_in(SPARSE, MULTI_VECTOR, CLASSIFICATION)
ANSWER_TEXT = Ability("answer", "a text", lambda each: _embeds_text(each) or _built_in_for_text(each))
ANY_JOB = Ability("speak", "this API", lambda each: ANSWER_TEXT.is_had_by(each) or RERANK.is_had_by(each))
