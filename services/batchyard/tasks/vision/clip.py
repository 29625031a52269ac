"""Serves CLIP and SigLIP, which embed texts and images in one space, and so can also classify zero-shot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from batchyard.tasks.base.parameters import check_names, kind_of, read_flag
from batchyard.tasks.checkpoints.config import count_positions, read_config
from batchyard.tasks.media.base64_input import is_data_url
from batchyard.tasks.media.decode_image import read_image
from batchyard.tasks.text.input_types import read_purpose
from batchyard.tasks.text.tokenizer import TRUNCATION_PARAMETERS, Tokenizer
from batchyard.tasks.vision import zero_shot
from batchyard.tasks.vision.model import VisionModel
from batchyard.tasks.vision.processor import VisionProcessor


@dataclass(frozen=True)
class TextLength:
    tokens: int
    fixed: bool
    """Whether every text is padded to that length. SigLIP reads its last position, even if it is padding."""


_CLIP_TOKENS, _SIGLIP_TOKENS = 77, 64
MAX_CACHED_LABELS = 4096
"""The number of cached label vectors at which a model empties its cache."""


def text_length(path: Path) -> TextLength:
    config = read_config(path / "config.json")
    positions = count_positions(config.get("text_config") or {})
    if "siglip" in config["model_type"]:
        # The pipeline pads to the length of training, even if more would fit.
        return TextLength(min(positions or _SIGLIP_TOKENS, _SIGLIP_TOKENS), fixed=True)
    return TextLength(positions or _CLIP_TOKENS, fixed=False)


def _text_objection(path: Path) -> str | None:
    """The fast path pads a text on the right, and does not mask the padding, as SigLIP was trained."""
    model_type = read_config(path / "config.json")["model_type"]
    if model_type not in ("clip", "siglip"):
        return f"the fast path does not know the model type {model_type}"
    config = read_config(path / "tokenizer_config.json", required=False)
    is_from_gemma = str(config.get("tokenizer_class")).startswith(("Gemma", "Siglip2"))
    if config.get("padding_side", "left" if is_from_gemma else "right") != "right":
        return "tokenizer_config.json does not set padding_side to right"
    if model_type == "siglip" and "attention_mask" in config.get("model_input_names", ["attention_mask"]):
        return "tokenizer_config.json does not leave attention_mask out of model_input_names"
    return None


class ClipProcessor(VisionProcessor):
    """Answers a text or an image with its vector, and an image that has `candidate_labels` with scores."""

    parts = ("image_processor", "tokenizer")
    takes_text, only_classifies = True, False

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self.length = text_length(context.path)
        self._is_siglip = "siglip" in read_config(context.path / "config.json")["model_type"]
        # SigLIP 2 was trained on lower case and says so, but Gemma's tokenizer, which it uses, ignores that.
        tokenizer_config = read_config(context.path / "tokenizer_config.json", required=False)
        self._lowers_case = self._is_siglip and bool(tokenizer_config.get("do_lower_case"))

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        return super().objection(path, trusted) or _text_objection(path)

    def warm(self) -> None:
        _ = self.tokenizer, self.pixels

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        sent, parameters = request.inputs, request.parameters
        known = (*vectors.PARAMETERS, *TRUNCATION_PARAMETERS, *zero_shot.PARAMETERS, "input_type")
        check_names(parameters, known)
        read_purpose(parameters)  # This only checks the value, since such a model has no prompts.
        vectors.check(parameters)
        read_flag(parameters, "truncate")
        if texts := zero_shot.hypotheses(parameters, required=self.only_classifies):
            labels = self.label_tensors(request, texts)
            return self.pixels(read_image(sent)) | labels
        if not isinstance(sent, str | bytes):
            raise InvalidInput(f"this model takes text or an image, not {kind_of(sent)}")
        if isinstance(sent, bytes) or not self.takes_text or is_data_url(sent):
            return self.pixels(read_image(sent))
        return self.text_tensors(request, sent)

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        if labels := request.parameters.get("candidate_labels"):
            return zero_shot.rank(labels, outputs["logits"], independent=self._is_siglip)
        return vectors.finish(outputs["embedding"], request.parameters, normalize=True).tolist()

    def label_tensors(self, request: Request, texts: Sequence[str]) -> Tensors:
        return join_rows("input_ids", [self._padded_ids(request, text) for text in texts])

    def text_tensors(self, request: Request, text: str) -> Tensors:
        return {"input_ids": np.array(self._padded_ids(request, text), np.int32)}

    def ids(self, request: Request, text: str) -> list[int]:
        return self.tokenizer.ids_for(request, text.lower() if self._lowers_case else text)

    def _padded_ids(self, request: Request, text: str) -> list[int]:
        ids = self.ids(request, text)
        padding = self.length.tokens - len(ids) if self.length.fixed else 0
        return ids + [self.tokenizer.pad_id] * padding

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.context.path, self.length.tokens, self.trusted)


class ClipImageProcessor(ClipProcessor):
    """Takes only images, so it reads any string as base64."""

    takes_text = False


class ZeroShotProcessor(ClipProcessor):
    """Requires `candidate_labels`."""

    only_classifies = True


class ClipModel(VisionModel):
    networks = "batchyard.tasks.networks.clip"
    takes_onnx_weights = False

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        super().__init__(engine_config, fixed_size)
        self._label_cache: dict[bytes, Tensors] = {}

    def run_rows(self, rows: Rows) -> list[Tensors]:
        """Embed the rows. Labels' vectors are cached, because callers send the same labels many times."""
        keys = [row["input_ids"].tobytes() if "input_ids" in row else b"" for row in rows]
        # Another thread may empty the cache meanwhile, so the entries are copied.
        known = {key: self._label_cache.get(key) for key in keys if key}
        missing = {key: row for key, row in zip(keys, rows, strict=True) if key and known[key] is None}
        computed = dict(zip(missing, super().run_rows(list(missing.values())), strict=True))
        if computed:
            self._label_cache = (
                self._label_cache if len(self._label_cache) < MAX_CACHED_LABELS else {}
            ) | computed
        images = iter(super().run_rows([row for row in rows if "input_ids" not in row]))
        return [(known[key] or computed[key]) if key else next(images) for key in keys]

    def join(self, item: Item, rows: Sequence[Tensors]) -> Tensors:
        """Return the image's logit for each label."""
        image, *labels = (vectors.unit(row["embedding"]) for row in rows)
        scale, bias = rows[0]["scaling"]
        return {"logits": np.array(labels) @ image * scale + bias}
