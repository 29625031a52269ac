"""`feature-extraction` for CLIP and SigLIP, which put texts and images in one space."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Request
from batchyard.errors import InvalidInput
from batchyard.tasks.builtin import BuiltinProcessor, check_names, flag, kind_of
from batchyard.tasks.checkpoint import read_config
from batchyard.tasks.images import ImageProcessor, read_image
from batchyard.tasks.network_model import NetworkModel
from batchyard.tasks.texts import Tokenizer
from batchyard.tasks.vectors import unit
from batchyard.tasks.wrappings import is_data_url


@dataclass(frozen=True)
class TextLength:
    tokens: int
    fixed: bool
    """SigLIP reads its last position, padding or not, so a shorter text gives another vector."""


FAMILIES = {"clip": TextLength(77, fixed=False), "siglip": TextLength(64, fixed=True)}


def text_length(path: Path) -> TextLength:
    config = read_config(path / "config.json")
    usual = FAMILIES[config["model_type"]]
    return replace(
        usual, tokens=(config.get("text_config") or {}).get("max_position_embeddings", usual.tokens)
    )


class DualEmbeddingProcessor(BuiltinProcessor):
    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._length = text_length(context.path)

    def warm(self) -> None:
        _ = self._tokenizer, self._pixels

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        sent = request.inputs
        check_names(request.parameters, ("normalize", "truncate"))
        flag(request.parameters, "normalize")
        flag(request.parameters, "truncate")
        if not isinstance(sent, str | bytes):
            raise InvalidInput(f"this model takes text or an image, not {kind_of(sent)}")
        if isinstance(sent, bytes) or is_data_url(sent):
            return {"pixel_values": self._pixels(read_image(sent))}
        ids = self._tokenizer.for_request(request, sent)
        if self._length.fixed:
            ids += [self._tokenizer.pad_id] * (self._length.tokens - len(ids))
        return {"input_ids": np.array(ids, np.int32)}

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        vector = outputs["embedding"]
        return (vector if request.parameters.get("normalize") is False else unit(vector)).tolist()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.context.path, self._length.tokens, self.trusted)

    @cached_property
    def _pixels(self) -> ImageProcessor:
        return ImageProcessor(self.context.path, self.trusted)


class DualEmbeddingModel(NetworkModel):
    networks = "batchyard.tasks.networks.dual"
