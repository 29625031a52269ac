"""The encoder that all fine-tunes of a base share in a process. It is open for as long as it has members."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.tasks.base.network_model import NetworkModel
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.finetunes import architectures
from batchyard.tasks.finetunes.factors import Factors, FactorStacker
from batchyard.tasks.finetunes.tensor_files import Array, weight_files

HIDDEN_STATES = "hidden_states"
"""The name of the shared network's one output."""


class SharedEncoder(NetworkModel):
    """Runs a base's encoder with other low-rank factors for each row, and returns its last hidden states.

    It is a model only so that its engine is chosen like any other's. Its members call `encode` from the infer
    process's threads, and nothing calls `predict`.
    """

    networks = "batchyard.tasks.networks.shared_encoder"
    unused_weights = ("classifier.", "pre_classifier.", "score.", "qa_outputs.", "head.")
    takes_onnx_weights = False

    def __init__(self, engine_config: EngineConfig, checkpoint: Path) -> None:
        """`checkpoint` is the base's whole folder. It is kept on disk, since an export may yet read it."""
        config = read_config(engine_config.recipe.path / "config.json")
        architecture = architectures.ARCHITECTURES[config["model_type"]]
        self._stacker = FactorStacker(list(architecture.linear_sizes(config).values()))
        self.takes_token_types = architecture.takes_token_types
        self.image_shape = (
            architectures.image_shape(architecture, config) if architecture.takes_images else None
        )
        super().__init__(engine_config, fixed_size=False)
        self._hold = engine_config.store.hold(checkpoint)

    @classmethod
    def engine_for(cls, requested: str) -> str:
        """Never compile, because each mix of ranks and targets would be another graph."""
        return "torch" if requested == "compile" else requested

    @property
    def precision(self) -> str:
        return self._selector.precision

    def encode(self, inputs: Tensors, factors: Sequence[Factors]) -> Array:
        """Make one call. A row's states may be NaN, which does not affect the other rows."""
        engine = self._selector.engine
        stacked = self._stacker.stack(factors, with_unused=engine.name != "torch")
        return engine.run("image" if self.image_shape else "text", inputs | stacked)[HIDDEN_STATES]

    def close(self) -> None:
        super().close()
        self._hold.close()


def encoder_id(engine_config: EngineConfig) -> str:
    """Return a digest of the encoder's files and settings. A base that is changed in place gets another."""
    config, folder = engine_config, engine_config.recipe.path
    facts: list[object] = [config.engine, config.precision, config.device, config.recipe.trusted]
    facts += map(file_identity, (folder / "config.json", *weight_files(folder)))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def file_identity(file: Path) -> tuple[str, int, int]:
    """Tell a file's versions apart as an export's key does. Hashing weights would take too long."""
    stat = file.stat()
    return str(file.resolve()), stat.st_size, stat.st_mtime_ns


@dataclass
class _Entry:
    opening: threading.Lock = field(default_factory=threading.Lock)
    encoder: SharedEncoder | None = None
    users: int = 0


class OpenEncoders:
    """Counts the users of each encoder. Any thread may call it, and opening one base delays no other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}

    def find(self, id: str) -> SharedEncoder | None:
        with self._lock:
            return entry.encoder if (entry := self._entries.get(id)) else None

    def acquire(self, id: str, engine_config: EngineConfig, checkpoint: Path) -> SharedEncoder:
        """Return an encoder, and open it if this is its first user. Call `release` unless this raises."""
        with self._lock:
            entry = self._entries.setdefault(id, _Entry())
            entry.users += 1
        try:
            with entry.opening:
                entry.encoder = entry.encoder or SharedEncoder(engine_config, checkpoint)
                return entry.encoder
        except BaseException:
            self.release(id)
            raise

    def release(self, id: str) -> None:
        with self._lock:
            entry = self._entries[id]
            entry.users -= 1
            if entry.users:
                return
            del self._entries[id]
        if entry.encoder:
            entry.encoder.close()


OPEN_ENCODERS = OpenEncoders()
