"""CLIP and SigLIP, which put texts and images in one space: their vectors, and zero-shot labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Item, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import InvalidInput
from batchyard.tasks.base import vectors
from batchyard.tasks.base.batching import Rows, join_rows
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.base.parameters import check_names, kind_of, read_flag
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.media.base64_input import is_data_url
from batchyard.tasks.media.decode_image import read_image
from batchyard.tasks.text.tokenizer import TRUNCATION_PARAMETERS, Tokenizer
from batchyard.tasks.vision import zero_shot
from batchyard.tasks.vision.features import VisionProcessor


@dataclass(frozen=True)
class TextLength:
    tokens: int
    fixed: bool
    """SigLIP reads its last position, padding or not, so a shorter text gives another vector."""


FAMILIES = {"clip": TextLength(77, fixed=False), "siglip": TextLength(64, fixed=True)}
MAX_CACHED_LABELS = 4096
"""How many labels' vectors a model keeps."""


def text_length(path: Path) -> TextLength:
    config = read_config(path / "config.json")
    usual = FAMILIES[config["model_type"]]
    text_config = config.get("text_config") or {}
    return replace(usual, tokens=text_config.get("max_position_embeddings", usual.tokens))


class ClipProcessor(VisionProcessor):
    takes_text, only_classifies = True, False

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._length = text_length(context.path)
        self._is_siglip = read_config(context.path / "config.json")["model_type"] == "siglip"

    def warm(self) -> None:
        _ = self._tokenizer, self.pixels

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        sent, parameters = request.inputs, request.parameters
        check_names(parameters, (*vectors.PARAMETERS, *TRUNCATION_PARAMETERS, *zero_shot.PARAMETERS))
        vectors.check(parameters)
        read_flag(parameters, "truncate")
        if texts := zero_shot.hypotheses(parameters, required=self.only_classifies):
            rows = [self._ids(request, text) for text in texts]
            return {"pixel_values": self.pixels(read_image(sent)), **join_rows("input_ids", rows)}
        if not isinstance(sent, str | bytes):
            raise InvalidInput(f"this model takes text or an image, not {kind_of(sent)}")
        if isinstance(sent, bytes) or not self.takes_text or is_data_url(sent):
            return {"pixel_values": self.pixels(read_image(sent))}
        return {"input_ids": np.array(self._ids(request, sent), np.int32)}

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        if labels := request.parameters.get("candidate_labels"):
            return zero_shot.rank(labels, outputs["logits"], independent=self._is_siglip)
        return vectors.finish(outputs["embedding"], request.parameters, normalize=True).tolist()

    def _ids(self, request: Request, text: str) -> list[int]:
        ids = self._tokenizer.for_request(request, text)
        padding = self._length.tokens - len(ids) if self._length.fixed else 0
        return ids + [self._tokenizer.pad_id] * padding

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.context.path, self._length.tokens, self.trusted)


class ClipImageProcessor(ClipProcessor):
    takes_text = False


class ZeroShotProcessor(ClipProcessor):
    only_classifies = True


class ClipModel(BuiltinModel):
    networks = "batchyard.tasks.networks.clip"

    def __init__(self, plan: EngineConfig, fixed_size: bool) -> None:
        super().__init__(plan, fixed_size)
        self._labels: dict[bytes, Tensors] = {}

    def run_rows(self, rows: Rows) -> list[Tensors]:
        """Callers send the same labels with picture after picture, so those are embedded once."""
        keys = [row["input_ids"].tobytes() if "input_ids" in row else b"" for row in rows]
        known = {key: self._labels.get(key) for key in keys if key}  # another batch may empty the store
        lacking = {key: row for key, row in zip(keys, rows, strict=True) if key and known[key] is None}
        learnt = dict(zip(lacking, super().run_rows(list(lacking.values())), strict=True))
        if learnt:
            self._labels = (self._labels if len(self._labels) < MAX_CACHED_LABELS else {}) | learnt
        images = iter(super().run_rows([row for row in rows if "input_ids" not in row]))
        return [(known[key] or learnt[key]) if key else next(images) for key in keys]

    def join(self, item: Item, rows: Sequence[Tensors]) -> Tensors:
        image, *labels = (vectors.unit(row["embedding"]) for row in rows)
        scale, bias = rows[0]["scaling"]
        return {"logits": np.array(labels) @ image * scale + bias}
