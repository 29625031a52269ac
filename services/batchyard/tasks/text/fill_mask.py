"""`fill-mask`: gives the likeliest tokens for each gap in a text, with a masked language model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Item, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import InvalidInput, LoadError
from batchyard.messages import TRUNCATED
from batchyard.tasks.base.parameters import check_names, read_count, read_strings
from batchyard.tasks.base.pipeline import unpack_json
from batchyard.tasks.base.pipeline_steps import Finished
from batchyard.tasks.descriptor import TEXT, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text.processor import TextProcessor
from batchyard.tasks.text.token_rows import TOKEN_TENSORS, TokenRowsModel
from batchyard.tasks.text.tokenizer import TRUNCATION_PARAMETERS, Tokenizer

TASK = Task(
    name="fill-mask",
    implementations=(
        Implementation(
            "text.fill_mask:FillMaskProcessor", "text.fill_mask:FillMaskModel", families=("text",)
        ),
    ),
    inputs=(TEXT,),
    sample=SampleRequest("Paris is the [MASK] of France."),
    other_samples=(SampleRequest("Paris is the <mask> of France."),),
    comparison="labels",
)

MAX_PREDICTIONS = 1000
"""The limit on `top_k` times the number of masks. Each prediction repeats the whole text."""

_DEFAULT_TOP_K = 5
_LONGEST_TARGET = 100
_MAX_TEXT_LOGITS = 2**29
"""The most logits of one text, which has one for every token of the vocabulary at every position."""
_MAX_SHARED_LOGITS = 2**27
"""The most logits of a forward pass that several texts share."""


class FillMaskProcessor(TextProcessor):
    def warm(self) -> None:
        if self.tokenizer.library.mask_token_id is None:
            raise LoadError(
                "the checkpoint's tokenizer does not define a `mask_token`, which fill-mask needs"
            )

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, ("top_k", "targets", *TRUNCATION_PARAMETERS))
        top_k = read_count(request.parameters, "top_k") or _DEFAULT_TOP_K
        targets = self._target_ids(read_strings(request.parameters, "targets") or [])
        text = read_text(request.inputs)
        encoding = self.tokenizer.encoding_for(request, text)
        masks = self._count_masks(text, encoding["input_ids"][0], request.state.get(TRUNCATED, False))
        top_k = min(top_k, len(targets) or top_k)
        if masks * top_k > MAX_PREDICTIONS:
            raise InvalidInput(f"top_k times the number of masks may be at most {MAX_PREDICTIONS:,}")
        tokens = {name: np.array(encoding[name][0], np.int32) for name in TOKEN_TENSORS if name in encoding}
        return tokens | {"targets": np.array(targets, np.int64), "top_k": np.array(top_k)}

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        return unpack_json(outputs)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.within_positions(self.context.path, None, self.trusted)
        tokenizer.limit = min(tokenizer.limit, _MAX_TEXT_LOGITS // len(tokenizer.library))
        return tokenizer

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.library.get_vocab())

    def _count_masks(self, text: str, ids: list[int], was_truncated: bool) -> int:
        """Return the number of masks. Raises InvalidInput if there is none, or if truncation removed one."""
        library = self.tokenizer.library
        masks = ids.count(library.mask_token_id)
        if was_truncated and masks < text.count(library.mask_token):
            raise InvalidInput(
                f"a {library.mask_token} lies outside this model's {self.tokenizer.limit} tokens:"
                " shorten the text"
            )
        if not masks:
            raise InvalidInput(f"the text has no mask: put {library.mask_token} where the word is missing")
        return masks

    def _target_ids(self, targets: Sequence[str]) -> list[int]:
        """Return the targets' distinct ids. A target that is not one token stands for its first token."""
        ids = set()
        for target in targets:
            if len(target) > _LONGEST_TARGET:
                raise InvalidInput(f"each of targets may have {_LONGEST_TARGET} characters")
            if target in self._vocabulary:
                ids.add(self._vocabulary[target])
            elif tokens := self.tokenizer.encode([target], add_special_tokens=False)["input_ids"][0]:
                ids.add(tokens[0])
            else:
                raise InvalidInput(f"the target {target!r} has no tokens")
        if ids:
            self.tokenizer.refuse_unknown(list(ids))
        return sorted(ids)


class FillMaskModel(TokenRowsModel):
    task = "fill-mask"
    auto_class = "AutoModelForMaskedLM"

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        super().__init__(engine_config, fixed_size)
        tokens = _MAX_SHARED_LOGITS // len(self.pipeline.tokenizer)
        self.limits = replace(self.limits, tokens=min(self.limits.tokens, tokens))

    def calls(self, batch: Sequence[Item]) -> Iterator[Finished]:
        for call in self.plan(batch):
            yield self._answers(batch, call)

    def _answers(self, batch: Sequence[Item], call: Sequence[int]) -> Finished:
        logits = self.logits([batch[index] for index in call])
        return {index: self._predictions(batch[index], row) for index, row in zip(call, logits, strict=True)}

    def _predictions(self, item: Item, logits: Any) -> Tensors:
        import torch

        ids = torch.tensor(item["input_ids"], dtype=torch.int64)
        outputs = {"input_ids": ids[None], "logits": logits[None, : len(ids)].float().cpu()}
        targets = np.array(item["targets"]) if item["targets"].size else None
        top_k = min(int(item["top_k"]), logits.shape[-1])
        return self.pack_answer(self.pipeline.postprocess(outputs, top_k=top_k, target_ids=targets))
