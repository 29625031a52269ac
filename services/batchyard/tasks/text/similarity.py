"""`sentence-similarity`: compares one sentence with several others, by their vectors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard.errors import InvalidInput
from batchyard.tasks.base.parameters import read_strings
from batchyard.tasks.base.vectors import unit
from batchyard.tasks.descriptor import SENTENCES, TEXT, Implementation, SampleRequest, Task

FAST_EMBEDDER, LIBRARY_EMBEDDER = (
    Implementation(
        f"text.embedding:{name}Processor",
        f"text.{module}:{name}Model",
        families=("sentence-transformers", "text"),
        embeds=("text",),
    )
    for name, module in (("TextEmbedding", "embedding_model"), ("LibraryEmbedding", "embedding"))
)
"""These classes serve both this task and `feature-extraction`."""

TASK = Task(
    name="sentence-similarity",
    implementations=(FAST_EMBEDDER, LIBRARY_EMBEDDER),
    inputs=(SENTENCES, TEXT),
    sample=SampleRequest({"source_sentence": "a cat", "sentences": ["a kitten"]}),
    comparison="ranking",
)

_FIELDS = {"source_sentence", "sentences"}


def read_texts(sent: object) -> list[str] | None:
    """Return the source sentence and then the others, or None if the input is not a comparison."""
    if not isinstance(sent, dict) or not _FIELDS & sent.keys():
        return None
    others = read_strings(sent, "sentences", may_be_empty=True)
    if sent.keys() != _FIELDS or others is None or not isinstance(sent["source_sentence"], str):
        raise InvalidInput('to compare texts, send {"inputs": {"source_sentence": "…", "sentences": ["…"]}}')
    return [sent["source_sentence"], *others]


def compare(vectors: NDArray[Any], measure: str) -> Any:
    """Score each vector against the first. `measure` is sentence-transformers' name for the function.

    Distances are negated, so that a higher score always means closer.
    """
    if measure in ("euclidean", "manhattan"):
        distances = np.linalg.norm(vectors[1:] - vectors[0], 1 if measure == "manhattan" else 2, axis=1)
        return (-distances).tolist()
    if measure != "dot":
        vectors = np.array(list(map(unit, vectors)))
    return (vectors[1:] @ vectors[0]).tolist()
