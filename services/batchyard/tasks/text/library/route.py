"""Finds the modules that will read a text, and measures the text as they will.

This module imports the library, so only the infer process may import it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import tokenizers
import torch
from sentence_transformers.base.modules import Normalize, Router, Transformer

from batchyard.errors import InvalidInput
from batchyard.tasks.checkpoints import sentence_architectures as architectures
from batchyard.tasks.text.library.cutter import TextCutter
from batchyard.tasks.text.modes import TextModelFacts
from batchyard.tasks.text.tokenizer import MAX_CHARACTERS

_VECTOR, _TOKEN_VECTORS = "sentence_embedding", "token_embeddings"
_IGNORE_PADDING = frozenset(
    {"Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "WeightedLayerPooling", "LogitScore"}
    | {"SpladePooling", "SparseAutoEncoder", "MultiVectorMask", "StaticEmbedding"}
)
"""The library's modules, apart from Transformer, whose answer for a text does not depend on its call."""


class Route:
    """The modules that read queries, or documents, or texts with no role. Without a Router, that is all.

    It changes the tokenizer's settings as it works, so only one thread may use it at a time.
    """

    def __init__(self, network: Any, role: str | None) -> None:
        """Raises InvalidInput if the checkpoint has no route for such texts."""
        self._network = network
        self.arguments: dict[str, str] = {"task": role} if role else {}
        """What tells the library to take this route."""
        self.modules = list(_follow(network, role))
        self._reader = reader = self.modules[0]
        self.tokenizer: Any = getattr(reader, "tokenizer", None)
        self._ceiling = _ceiling(reader)
        self._limits = _limits(reader) if _truncates(reader) else [int(self._ceiling)]
        self.cutter = TextCutter(self.tokenizer, max(self._limits, default=None))
        self.may_pad = all(map(_ignores_padding, self.modules))

    @cached_property
    def facts(self) -> TextModelFacts:
        """Describe the route. Its length limit is the one for its role, which may not be the checkpoint's."""
        modes = next((each.pooling_mode for each in self.modules if type(each).__name__ == "Pooling"), None)
        return TextModelFacts(self._max_tokens(), (modes,) if isinstance(modes, str) else modes)

    def per_token_arguments(self) -> dict[str, str]:
        """Return what makes the library give each token's vector. Raises InvalidInput if there are none."""
        if not isinstance(self._reader, Transformer) or self._reader.module_output_name != _TOKEN_VECTORS:
            raise InvalidInput("this model gives no vector for each token, only one for the whole text")
        return {"output_value": _TOKEN_VECTORS}

    def _max_tokens(self) -> int | None:
        """Measure a text that is too long, because several settings decide where the library truncates."""
        if not self._limits or not _truncates(self._reader):
            return max(self._limits, default=None)
        long_text = "a " * (max(self._limits) + 1)
        is_pair = type(self._network).__name__ == "CrossEncoder"
        return self.measure(self.as_input(("a", long_text) if is_pair else (long_text,), ""), "")[0]

    @contextmanager
    def skipping_final_normalize(self) -> Iterator[bool]:
        """Keep a Normalize that ends the route from changing the vector, and yield whether there is one."""
        last = self.modules[-1]
        if type(last) is not Normalize or {last.module_input_name, last.module_output_name} != {_VECTOR}:
            yield False
            return
        last.module_output_name = "normalized_embedding"
        try:
            yield True
        finally:
            last.module_output_name = _VECTOR

    def as_input(self, texts: Sequence[str], prompt: str) -> Any:
        """Return a text or a pair as the library takes it, with no more of a huge text than can matter."""
        parts = self.cutter.shorten(texts, prompt)
        if len(parts) == 1:
            return parts[0]
        formatter = getattr(self._reader, "input_formatter", None)
        if formatter and "message" in self._reader.modalities and formatter.message_format == "structured":
            return tuple({"text": part} for part in parts)  # A bare URL would be taken for an image.
        return tuple(parts)

    def measure(self, sent: Any, prompt: str) -> tuple[int, bool]:
        """Return how many tokens the model will read, and whether that is fewer than the input has."""
        features = self._network.preprocess([sent], prompt=prompt, **self.arguments)
        if "input_ids" not in features:
            return 0, False
        self._refuse_unknown(features)
        tokens = int(features["input_ids"].numel())
        if tokens > self._ceiling:
            raise InvalidInput(
                f"the text is over this model's {self._ceiling} tokens, and its processing_kwargs keep it"
                " from being truncated to that: shorten it"
            )
        if not self._limits or tokens < min(self._limits):
            return tokens, False
        if not isinstance(self._reader, Transformer):
            return tokens, isinstance(sent, str) and self.cutter.count(prompt + sent) > tokens
        sections = {
            "text",
            *(name for name, each in self._reader.processing_kwargs.items() if "truncation" in each),
        }
        uncut = {name: {"truncation": False, "padding": False} for name in sections}
        whole = self._network.preprocess([sent], prompt=prompt, processing_kwargs=uncut, **self.arguments)
        return tokens, whole["input_ids"].numel() > tokens

    def _refuse_unknown(self, features: Any) -> None:
        """Refuse an id that has no embedding. On a GPU, looking one up would end the infer process."""
        ids, types = features["input_ids"], features.get("token_type_ids")
        is_transformer = isinstance(self._reader, Transformer)
        if not ids.numel():
            if is_transformer:
                raise InvalidInput("the text is empty")
            return
        if (highest := int(ids.max())) >= _table_size(self._reader):
            name_of = getattr(self.tokenizer, "convert_ids_to_tokens", None) or self.tokenizer.id_to_token
            raise InvalidInput(
                f"the model has no embedding for the token {name_of(highest)!r} (id {highest}): send the text"
                " without it"
            )
        kinds = getattr(self._reader.config, "type_vocab_size", 0) if is_transformer else 0
        if kinds and types is not None and int(types.max()) >= kinds:
            raise InvalidInput("the model has no embedding for the second text of a pair")


def _follow(modules: Any, role: str | None) -> Iterator[Any]:
    for module in modules:
        if isinstance(module, Router):
            yield from _follow(module.sub_modules[_route_name(module, role)], role)
        else:
            yield module


def _route_name(router: Any, role: str | None) -> str:
    """Choose as the Router will: by its mappings, then by the role or modality, then by default."""
    keys = ((role, "text"), (role, None), (None, "text"), (None, None))
    names = [*(router.route_mappings.get(key) for key in keys), role, "text"]
    if found := next((name for name in names if name in router.sub_modules), None):
        return str(found)
    if role is None and router.default_route is not None:
        return str(router.default_route)
    if role is None:
        raise InvalidInput("this model has no default route: set prompt_name to query or document")
    raise InvalidInput(
        f"this model has no route for a {role}: its routes are {', '.join(router.sub_modules)}"
    )


def _limits(reader: Any) -> list[int]:
    """Return every number of tokens at which the module may truncate."""
    tokenizer = getattr(reader, "tokenizer", None)
    if isinstance(tokenizer, tokenizers.Tokenizer):
        return [tokenizer.truncation["max_length"]] if tokenizer.truncation else []
    limits = [getattr(reader, "max_seq_length", None)]
    if isinstance(reader, Transformer):
        limits += [reader.query_length, reader.document_length, (reader.query_expansion or {}).get("length")]
        limits += [section.get("max_length") for section in reader.processing_kwargs.values()]
    return [
        each for each in limits if isinstance(each, int) and each < MAX_CHARACTERS and tokenizer is not None
    ]


def _truncates(reader: Any) -> bool:
    sections = reader.processing_kwargs.values() if isinstance(reader, Transformer) else ()
    return not any(each.get("truncation", True) in (False, None, "do_not_truncate") for each in sections)


def _ceiling(reader: Any) -> float:
    """Return the most tokens that may reach the network. On a GPU, a position too many ends the process."""
    if not isinstance(reader, Transformer):
        return math.inf
    positions = architectures.position_table_size(reader.config.get_text_config().to_dict())
    return positions or max([architectures.UNSTATED_LIMIT, *_limits(reader)])


def _table_size(reader: Any) -> float:
    if isinstance(reader, Transformer):
        return getattr(reader.config.get_text_config(), "vocab_size", None) or math.inf
    tables = (
        each for each in reader.modules() if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)
    )
    return next((each.num_embeddings for each in tables), getattr(reader, "num_dimensions", math.inf))


def _ignores_padding(module: Any) -> bool:
    if not type(module).__module__.startswith("sentence_transformers."):
        return False
    # If a text has no token after its prompt, such a pooling reads the first position, which may be padding.
    if not getattr(module, "include_prompt", True) and "cls" in module.pooling_mode:
        return False
    if not isinstance(module, Transformer):
        return type(module).__name__ in _IGNORE_PADDING
    config, tokenizer = module.config.to_dict(), module.tokenizer
    is_stock = type(module.model).__module__.startswith("transformers.")
    if not (is_stock and architectures.may_pad(config)) or module.processing_kwargs.keys() - {
        "chat_template"
    }:
        return False
    if "attention_mask" not in tokenizer.model_input_names or tokenizer.pad_token_id >= _table_size(module):
        return False
    # A decoder's classifier finds the end of a text by the padding token that its configuration names.
    if (
        module.transformer_task == "sequence-classification"
        and config.get("pad_token_id") != tokenizer.pad_token_id
    ):
        return False
    if tokenizer.padding_side == "right":
        return True
    # Padding on the left shifts the positions, and the first token, which an encoder's classifier reads.
    is_shiftable = module.transformer_task != "sequence-classification" and not module.query_expansion
    return is_shiftable and architectures.is_rotary(config)
