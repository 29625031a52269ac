"""`zero-shot-classification`: scores a text against labels that the caller chooses.

The checkpoint is a classifier for natural language inference. Each label is put into a sentence, the
hypothesis, and its score is how strongly the text entails that sentence.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Item, Request
from batchyard.errors import InvalidInput, LoadError
from batchyard.tasks.base.batching import join_rows, split_rows
from batchyard.tasks.base.candidate_labels import fill_template, read_labels
from batchyard.tasks.base.labels import softmax
from batchyard.tasks.base.parameters import check_names, read_flag
from batchyard.tasks.base.pipeline_steps import Finished
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.descriptor import TEXT_WITH_LABELS, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text.processor import TextProcessor
from batchyard.tasks.text.token_rows import TOKEN_TENSORS, TokenRowsModel
from batchyard.tasks.text.tokenizer import TRUNCATION_PARAMETERS

TASK = Task(
    name="zero-shot-classification",
    implementations=(
        Implementation(
            "text.zero_shot:ZeroShotTextProcessor", "text.zero_shot:ZeroShotTextModel", families=("text",)
        ),
    ),
    inputs=(TEXT_WITH_LABELS,),
    sample=SampleRequest("My parcel never came", parameters={"candidate_labels": ["delivery", "billing"]}),
    comparison="labels",
)

MAX_CHARACTERS_READ = 4_000_000
"""The limit on the characters of all of an input's pairs, since the text is read again for each label."""

_PARAMETERS = ("candidate_labels", "hypothesis_template", "multi_label", *TRUNCATION_PARAMETERS)
_TEMPLATE = "This example is {}."


class ZeroShotTextProcessor(TextProcessor):
    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._entailment = _entailment_class(context.path)

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        objection = super().objection(path, trusted)
        if _entailment_class(path) == -1:
            return "config.json has no label named entailment, so its last label is taken to mean that"
        return objection

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, _PARAMETERS)
        read_flag(request.parameters, "multi_label")
        hypotheses = self._hypotheses(request.parameters)
        text = self._part_that_fits(read_text(request.inputs), request.parameters)
        if sum(len(text) + len(each) for each in hypotheses) > MAX_CHARACTERS_READ:
            raise InvalidInput(
                f"the text is read once for each label, which may make {MAX_CHARACTERS_READ:,} characters in"
                " all: send fewer labels, or a shorter text"
            )
        pairs = [(text, hypothesis) for hypothesis in hypotheses]
        rows = self.tokenizer.encodings_for_each([request] * len(pairs), pairs)
        tensors: dict[str, ArrayLike] = {}
        for name in (name for name in TOKEN_TENSORS if name in rows[0]):
            tensors |= join_rows(name, [row[name] for row in rows])
        return tensors

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        labels, logits = request.parameters["candidate_labels"], outputs["logits"].astype(np.float64)
        if request.parameters.get("multi_label") or len(labels) == 1:
            contradiction = -1 if self._entailment == 0 else 0
            scores = softmax(logits[:, [contradiction, self._entailment]])[:, 1]
        else:
            scores = softmax(logits[:, self._entailment])
        return [
            {"label": labels[at], "score": float(scores[at])} for at in np.argsort(-scores, kind="stable")
        ]

    def _hypotheses(self, parameters: Mapping[str, Any]) -> list[str]:
        """Return each label's sentence. None takes over half of the input, so truncation never cuts one."""
        labels, most = read_labels(parameters), self.tokenizer.limit // 2
        hypotheses = fill_template(labels, parameters, _TEMPLATE)
        for label, hypothesis in zip(labels, hypotheses, strict=True):
            if len(self.tokenizer(hypothesis)[0]) > most:
                raise InvalidInput(
                    f"the label {label[:40]!r} and its template are over {most} tokens together"
                )
        return hypotheses

    def _part_that_fits(self, text: str, parameters: dict[str, Any]) -> str:
        """Drop the end of a long text once, so that it is not tokenised again for every label."""
        if not text.strip():
            raise InvalidInput("the text is empty")
        tokenizer, uncounted = self.tokenizer, Request(None, parameters)
        start = tokenizer.first_tokens(text, tokenizer.limit) if tokenizer.library.is_fast else text
        is_same = start == text or tokenizer.ids_for(uncounted, start) == tokenizer.ids_for(uncounted, text)
        return start if is_same else text


class ZeroShotTextModel(TokenRowsModel):
    task = "zero-shot-classification"
    auto_class = "AutoModelForSequenceClassification"

    def calls(self, batch: Sequence[Item]) -> Iterator[Finished]:
        """Run the pairs of all items together, and first those of the item that has the least work."""
        pairs = [split_rows(item) for item in batch]
        owners = [(index, at) for index, each in enumerate(pairs) for at in range(len(each))]
        calls = [[owners[row] for row in call] for call in self.plan([row for each in pairs for row in each])]
        calls.sort(key=lambda call: min(batch[index]["input_ids"].size for index, _ in call))
        done: list[dict[int, NDArray[Any]]] = [{} for _ in batch]
        for planned in calls:
            if not (call := [(index, at) for index, at in planned if not batch[index].ended]):
                continue
            logits = self.finite(self.logits([pairs[index][at] for index, at in call])).numpy()
            for (index, at), row in zip(call, logits, strict=True):
                done[index][at] = row
            yield {
                index: {"logits": np.stack([done[index][at] for at in sorted(done[index])])}
                for index in dict(call)
                if len(done[index]) == len(pairs[index])
            }


def _entailment_class(folder: Path) -> int:
    """Return the number of the class that means entailment, or -1 for the last class if none says so."""
    config = read_config(folder / "config.json")
    names = config.get("id2label") or {}
    if (len(names) or config.get("num_labels")) == 1:
        raise LoadError("the checkpoint has one label, and zero-shot-classification needs at least two")
    numbers = config.get("label2id") or {name: number for number, name in names.items()}
    return next((int(number) for name, number in numbers.items() if name.lower().startswith("entail")), -1)
