"""`text-ranking`: scores how relevant a document is to a query, with a cross-encoder."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchyard.authoring import Request
from batchyard.engines.interface import Tensors
from batchyard.tasks.base import labels
from batchyard.tasks.base.parameters import check_names, read_choice, read_count
from batchyard.tasks.descriptor import TEXT_PAIR, Implementation, SampleRequest, Task
from batchyard.tasks.text.classification import TextClassificationProcessor, read_pair
from batchyard.tasks.text.tokenizer import TRUNCATION_PARAMETERS

TASK = Task(
    name="text-ranking",
    implementations=(
        Implementation(
            "text.ranking:RankingProcessor", "text.classification:TextClassificationModel", families=("text",)
        ),
    ),
    inputs=(TEXT_PAIR,),
    answer="score",
    sample=SampleRequest({"text": "What purrs?", "text_pair": "Cats purr."}),
)


class RankingProcessor(TextClassificationProcessor):
    def read_texts(self, request: Request) -> list[str]:
        check_names(request.parameters, ("function_to_apply", "max_tokens_per_doc", *TRUNCATION_PARAMETERS))
        read_choice(request.parameters, "function_to_apply", ("sigmoid", "none"))
        query, document = read_pair(request.inputs)
        if max_tokens := read_count(request.parameters, "max_tokens_per_doc"):
            document = self.tokenizer.first_tokens(document, max_tokens)
        return [query, document]

    def postprocess_block(self, parameters: Mapping[str, Any], outputs: Sequence[Tensors]) -> Any:
        logits = np.array([each["logits"] for each in outputs], np.float64)
        # With several labels, the last one means relevant. These are the log-odds that softmax gives it.
        odds = logits[:, -1] - (np.logaddexp.reduce(logits[:, :-1], axis=1) if logits.shape[1] > 1 else 0)
        return labels.FUNCTIONS[parameters.get("function_to_apply") or "sigmoid"](odds).tolist()
