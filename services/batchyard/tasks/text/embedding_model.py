"""The models of a dense text embedder on the fast path."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from batchyard.authoring import Item
from batchyard.engines.interface import Recipe, Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import LoadError, ModelError
from batchyard.system import hardware
from batchyard.tasks.base.batching import PER_TOKEN, Rows
from batchyard.tasks.base.network_model import NetworkModel
from batchyard.tasks.checkpoints import sentence_config
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.sentence_architectures import has_own_class

_STEP_SECONDS = 0.01
"""How long one step waits for a load. Other work runs between the steps."""


class TextEncoderModel(NetworkModel):
    """The base class of the models that run an embedder's encoder."""

    unused_weights = ("classifier.", "pre_classifier.", "score.", "qa_outputs.")

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        super().__init__(engine_config, fixed_size)
        config = read_config(self.transformer_folder(engine_config.recipe.path) / "config.json")
        if engine_config.recipe.trusted and has_own_class(config):
            self.limits = replace(self.limits, padding=0)

    @staticmethod
    def transformer_folder(path: Path) -> Path:
        return sentence_config.read(path).encoder


class PerTokenModel(TextEncoderModel):
    """Gives the vector of each token of a text."""

    networks = "batchyard.tasks.text.per_token_network"
    is_exportable = False

    def run(self, rows: Rows) -> list[Tensors]:
        padded = super().run([{"input_ids": row["input_ids"]} for row in rows])
        return [
            {"embedding": outputs["embedding"][: len(row["input_ids"])]}
            for row, outputs in zip(rows, padded, strict=True)
        ]


class TextEmbeddingModel(TextEncoderModel):
    """Gives one vector for each text.

    Its network pools on the device, so it cannot give each token's vector. The first item that asks for those
    starts to load a `PerTokenModel` in the background, whose memory counts as this model's from then on.
    """

    networks = "batchyard.tasks.networks.sentence_encoder"

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        super().__init__(engine_config, fixed_size)
        self._engine_config, self._lock = engine_config, threading.Lock()
        self._per_token: Future[PerTokenModel] | None = None
        self._is_closed = False

    @property
    def memory_bytes(self) -> int:
        load = self._per_token
        has_loaded = load is not None and load.done() and not load.exception()
        return super().memory_bytes + (load.result().memory_bytes if load and has_loaded else 0)

    def steps(self, batch: Sequence[Item]) -> Iterator[list[Tensors | None]]:
        if PER_TOKEN not in batch[0]:
            yield from super().steps(batch)
            return
        load = self._start_per_token()
        while wait([load], _STEP_SECONDS).not_done:
            yield [None] * len(batch)
        if load.exception():
            with self._lock:  # Its traceback may hold weights, and the next item may try again.
                self._per_token = None if self._per_token is load else self._per_token
        yield from load.result().steps(batch)

    def close(self) -> None:
        with self._lock:
            load, self._per_token, self._is_closed = self._per_token, None, True
        if load:
            load.add_done_callback(_close_loaded)
        super().close()

    def _start_per_token(self) -> Future[PerTokenModel]:
        """Return the load, and start it if there is none."""
        with self._lock:
            if self._is_closed:
                raise ModelError("the model has been closed")
            if self._per_token is None:
                thread = ThreadPoolExecutor(1, "per-token-loader")
                self._per_token = thread.submit(self._load_per_token)
                thread.shutdown(wait=False)
            return self._per_token

    def _load_per_token(self) -> PerTokenModel:
        own = self._engine_config
        config = replace(
            own,
            recipe=Recipe(PerTokenModel.networks, own.recipe.path, own.recipe.trusted),
            engine="torch",
            precision="float32" if own.precision == "int8" else own.precision,
        )
        needed = self.memory_bytes + PerTokenModel.min_memory_bytes(config)
        if needed > (own.max_memory or hardware.usable_memory()):
            raise LoadError(
                "each token's vector needs a second copy of the encoder, and there is no room for it"
            )
        PerTokenModel.import_libraries(config)
        model = PerTokenModel(config, fixed_size=False)
        model.on_tokens = self.on_tokens
        return model


def _close_loaded(load: Future[PerTokenModel]) -> None:
    if not load.exception():
        load.result().close()
