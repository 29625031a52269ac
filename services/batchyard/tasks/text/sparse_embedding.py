"""`sparse-embedding`: turns a text into a few weighted entries of a long vector, as SPLADE does."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from batchyard.engines.interface import Tensors
from batchyard.tasks.descriptor import TEXT, Implementation, SampleRequest, Task
from batchyard.tasks.text.library.model import SentenceLibraryModel
from batchyard.tasks.text.library.processor import SentenceLibraryProcessor

TASK = Task(
    name="sparse-embedding",
    implementations=(
        Implementation(
            "text.sparse_embedding:SparseEmbeddingProcessor",
            "text.sparse_embedding:SparseEmbeddingModel",
            families=("sentence-transformers", "text"),
        ),
    ),
    inputs=(TEXT,),
    sample=SampleRequest("Hello, world"),
    comparison="vectors",
)


class SparseEmbeddingProcessor(SentenceLibraryProcessor):
    library_class = "SparseEncoder"

    def answer(self, outputs: Mapping[str, NDArray[Any]], parameters: Mapping[str, Any]) -> Any:
        entries = zip(outputs["indices"].tolist(), outputs["values"].tolist(), strict=True)
        return [{"index": index, "value": value} for index, value in entries]


class SparseEmbeddingModel(SentenceLibraryModel):
    library_class = "SparseEncoder"
    max_call_tokens = 4096
    """Each token of a call has a logit for the whole vocabulary."""

    def call(self, inputs: list[Any], route: object, **arguments: Any) -> list[Tensors]:
        vectors = (
            self.network.encode(inputs, convert_to_sparse_tensor=False, **arguments).float().cpu().numpy()
        )
        return [{"indices": (active := each.nonzero()[0]), "values": each[active]} for each in vectors]
