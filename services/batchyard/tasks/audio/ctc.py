"""Speech recognition with wav2vec 2.0 and other CTC models, which predict one letter for each 20 ms."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Item, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import InvalidInput
from batchyard.tasks.audio.speech_recognition import AudioProcessor, read_extractor_config
from batchyard.tasks.base.batching import LENGTHS, join_rows
from batchyard.tasks.base.network_model import NetworkModel
from batchyard.tasks.base.parameters import check_names
from batchyard.tasks.checkpoints.parts import load_part

WINDOW_SECONDS = 30
WINDOW_TO_MARGIN = 6
"""A window is this many times as long as the margin at each end, which serves only as context."""
_ONLY_FOR_WHISPER = {
    "language": "cannot be told a language",
    "prompt": "takes no prompt",
    "return_timestamps": "gives no timestamps, and so no subtitles",
    "task": "cannot translate",
    "temperature": "does not sample",
}


class CtcProcessor(AudioProcessor):
    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        has_ngrams = str(read_extractor_config(path).get("processor_class")).endswith("WithLM")
        unused = "the checkpoint's n-gram language model is not used, as in transformers without pyctcdecode"
        return super().objection(path, trusted) or (unused if has_ngrams else None)

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        for name in request.parameters:
            if name in _ONLY_FOR_WHISPER:
                raise InvalidInput(f"{name} needs a Whisper model: this one {_ONLY_FOR_WHISPER[name]}")
        check_names(request.parameters, ("return_details",))
        rate = self.features.sampling_rate
        samples, window = self.read_samples(request), WINDOW_SECONDS * rate
        # The first layers need some minimum length.
        samples = np.pad(samples, (0, max(rate // 10 - len(samples), 0)))
        overlap = 2 * window // WINDOW_TO_MARGIN
        starts = range(0, max(len(samples) - overlap, 1), window - overlap)
        rows = [
            self.features(samples[at : at + window], sampling_rate=rate)["input_values"][0] for at in starts
        ]
        return join_rows("input_values", rows, np.float32)

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        details = {"duration": request.state["duration"]} if "duration" in request.state else {}
        return {"text": outputs["text"].item()} | details


class CtcModel(NetworkModel):
    networks = "batchyard.tasks.networks.ctc"
    is_exportable = False

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        self._tokenizer = load_part("tokenizer", engine_config.recipe.path, engine_config.recipe.trusted)
        super().__init__(engine_config, fixed_size)

    def join(self, item: Item, rows: Sequence[Tensors]) -> Tensors:
        """Decode the windows' letters as one text, without the margins where the windows overlap."""
        samples, letters = int(item[LENGTHS][0]), len(rows[0]["letters"])
        hop = round(samples / (letters + 1))  # The first layers leave a window one letter short.
        margin, end = samples // WINDOW_TO_MARGIN // hop, samples // hop
        kept = []
        for at, row in enumerate(rows):
            is_first, is_last = at == 0, at == len(rows) - 1
            kept.append(row["letters"][0 if is_first else margin : None if is_last else end - margin])
        return {"text": np.array(self._tokenizer.decode(np.concatenate(kept)), object)}
