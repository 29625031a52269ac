"""`multi-vector-embedding`: turns a text into one vector for each token, as ColBERT does."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from batchyard.engines.interface import Tensors
from batchyard.tasks.descriptor import TEXT, Implementation, SampleRequest, Task
from batchyard.tasks.text.library.model import SentenceLibraryModel
from batchyard.tasks.text.library.processor import SentenceLibraryProcessor

TASK = Task(
    name="multi-vector-embedding",
    implementations=(
        Implementation(
            "text.multi_vector_embedding:MultiVectorProcessor",
            "text.multi_vector_embedding:MultiVectorModel",
            families=("sentence-transformers", "text"),
        ),
    ),
    inputs=(TEXT,),
    sample=SampleRequest("Hello, world", parameters={"prompt_name": "query"}),
    comparison="vectors",
)


class MultiVectorProcessor(SentenceLibraryProcessor):
    library_class = "MultiVectorEncoder"

    def answer(self, outputs: Mapping[str, NDArray[Any]], parameters: Mapping[str, Any]) -> Any:
        return outputs["embeddings"]


class MultiVectorModel(SentenceLibraryModel):
    library_class = "MultiVectorEncoder"

    def call(self, inputs: list[Any], route: object, **arguments: Any) -> list[Tensors]:
        return [
            {"embeddings": each.float().cpu().numpy()} for each in self.network.encode(inputs, **arguments)
        ]
