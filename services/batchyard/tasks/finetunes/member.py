"""Describes a model that shares a base's encoder, and reads the weights that are its own.

A member is an adapter, a full checkpoint whose encoder equals the base's, or the base itself.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchyard.errors import LoadError
from batchyard.tasks.checkpoints import sentence_config
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.finetunes import architectures, head_weights, layout
from batchyard.tasks.finetunes.adapter import Adapter, AdapterParts
from batchyard.tasks.finetunes.architectures import Architecture, Config, HeadKind, HeadLayer
from batchyard.tasks.finetunes.factors import Factors
from batchyard.tasks.finetunes.head_weights import HeadWeights, SharedTensors
from batchyard.tasks.finetunes.heads import Head
from batchyard.tasks.finetunes.tensor_files import Array, Weights, open_weights, weight_files

NOT_ONLY_A_HEAD = (
    "leave out spec.base to serve it on its own, or set spec.base to the checkpoint whose encoder it kept"
)
_BUFFERS = ("position_ids", "token_type_ids", "inv_freq")
"""Some versions of transformers save these, and all of them compute their own."""


class MemberWeights(NamedTuple):
    factors: Factors
    head: Head
    memory_bytes: int
    shared: list[SharedTensors]
    """The tensors that other members find for as long as this is kept."""


@dataclass(frozen=True)
class Member:
    """Where a member's files are. It holds no weights, so it is cheap to keep while the model is loaded."""

    kind: HeadKind
    path: Path
    """The folder that the processors read."""
    base: Path
    own: Path | None = None
    """The folder of the adapter or the full checkpoint, or None for the base itself."""
    is_adapter: bool = False

    @property
    def encoder_folder(self) -> Path:
        return layout.encoder_folder(self.base)

    def least_bytes(self) -> int:
        """Return about the size of the member's own weights, without reading them."""
        files = [file for folder in self._own_dense_folders() for file in weight_files(folder)]
        return sum(file.stat().st_size for file in files)

    def read(self) -> MemberWeights:
        """Read and check the member's own weights. Raises LoadError."""
        config, encoder = read_config(self.path / "config.json"), self.encoder_folder
        architecture = architectures.ARCHITECTURES[config["model_type"]]
        layers = architecture.heads(config)[self.kind]
        weights, pairs, own = HeadWeights({}), dict[int, tuple[Array, Array]](), dict[str, Array]()
        base_tensors = head_weights.shared_tensors(encoder, architecture) if layers else SharedTensors()
        weights.shared.append(base_tensors)
        if self.own and self.is_adapter:
            adapter = Adapter.open(self.own)
            parts = adapter.parts(architecture, config)
            if reason := adapter.config.reason_to_run_alone or parts.reason_to_run_alone:
                raise LoadError(f"the source changed while it was being loaded: {reason}")
            check_head(adapter, parts, self.kind, layers, base_tensors)
            numbers = {name: number for number, name in enumerate(architecture.linear_sizes(config))}
            pairs = {
                numbers[name]: adapter.read_factors(each) for name, each in parts.encoder_factors.items()
            }
            names = set(head_weights.tensor_names(layers)) & parts.head_tensors.keys()
            own = {name: adapter.weights.read(parts.head_tensors[name]) for name in names}
            targeted = {layer.name for layer in layers} & parts.head_factors.keys()
            weights.factors = {name: adapter.read_factors(parts.head_factors[name]) for name in targeted}
            weights.tensors = base_tensors | own
        elif self.own:
            saved = _read_head_alone(layout.encoder_folder(self.own), encoder, architecture, layers)
            own = {
                name: each
                for name, each in saved.items()
                if not np.array_equal(each, base_tensors.get(name, ()))
            }
            weights.tensors = {
                name: own.get(name, base_tensors.get(name, each)) for name, each in saved.items()
            }
        else:
            weights.tensors = base_tensors
        head, factors = (
            head_weights.build(self.kind, architecture, config, self.path, weights),
            Factors(pairs),
        )
        arrays = [*own.values(), *(each for pair in weights.factors.values() for each in pair)]
        size = factors.memory_bytes + sum(each.nbytes for each in arrays) + self.least_bytes()
        return MemberWeights(factors, head, size, weights.shared)

    def _own_dense_folders(self) -> list[Path]:
        if self.kind != "embedding" or not self.own or not (self.own / "modules.json").exists():
            return []
        return [each.folder for each in sentence_config.read(self.path).head if each.kind == "Dense"]


def adapter_bytes(adapter: Adapter) -> int:
    return 4 * sum(map(math.prod, adapter.weights.shapes.values()))


def check_head(
    adapter: Adapter,
    parts: AdapterParts,
    kind: HeadKind,
    layers: Collection[HeadLayer],
    base_names: Collection[str] | None,
) -> None:
    """Raise LoadError unless an adapter and its base have exactly the tensors of a head between them.

    `base_names` holds the plain names of the base's tensors, or is None if they are not known yet.
    """
    if kind in ("embedding", "image-embedding"):  # Any classifier is for another task.
        return
    needed = list(head_weights.tensor_names(layers))
    for name in (*parts.head_tensors, *(f"{module}.weight" for module in parts.head_factors)):
        if name not in needed and not name.startswith("pooler."):
            raise LoadError(
                f"the adapter has {name[:200]}, which the head of this task does not use: set spec.task to"
                " the task that it was trained for, and spec.base to the checkpoint that it was trained on"
            )
    for name in (each for each in needed if each not in parts.head_tensors):
        module = name.partition(".")[0]
        if module in adapter.config.modules_to_save:
            raise LoadError(
                f"{adapter.file.name} lacks {name}, although modules_to_save lists it: save it again"
            )
        if base_names is not None and name not in base_names:
            raise LoadError(
                f"neither the adapter nor its base has {name}, so it was random in training and was not"
                f" saved: train again with {module!r} in modules_to_save, or set spec.base to a checkpoint"
                " that has it"
            )


def check_settings(config: Config, base_config: Config, advice: str) -> None:
    """Raise LoadError if a fine-tune's config.json describes another encoder than its base's."""
    architecture = architectures.find(base_config)
    ours, theirs = (
        {"model_type": each.get("model_type")} | (architecture.settings(each) if architecture else {})
        for each in (config, base_config)
    )
    if key := next((key for key in ours if ours[key] != theirs[key]), None):
        raise LoadError(
            f"config.json sets {key} to {str(ours[key])[:80]}, and the base's sets it to"
            f" {str(theirs[key])[:80]}: {advice}"
        )


def _read_head_alone(
    folder: Path, base: Path, architecture: Architecture, layers: Collection[HeadLayer]
) -> dict[str, Array]:
    """Return a full checkpoint's head. Raises LoadError if its encoder is not exactly the base's."""
    ours, theirs = open_weights(folder), open_weights(base)
    our_names, their_names = (_encoder_names(each, architecture) for each in (ours, theirs))
    for name in sorted(our_names.keys() | their_names.keys()):
        if name not in our_names or name not in their_names:
            difference = f"{'it' if name in their_names else 'the base'} has no {name[:200]}"
        elif not np.array_equal(ours.read(our_names[name]), theirs.read(their_names[name])):
            difference = f"{name} differs"
        else:
            continue
        raise LoadError(f"the checkpoint's encoder is not its base's, since {difference}: {NOT_ONLY_A_HEAD}")
    needed = set(head_weights.tensor_names(layers))
    return {
        name: ours.read(saved) for saved in ours.shapes if (name := architecture.plain_name(saved)) in needed
    }


def _encoder_names(weights: Weights, architecture: Architecture) -> dict[str, str]:
    names = {
        architecture.plain_name(saved): saved for saved in weights.shapes if not saved.endswith(_BUFFERS)
    }
    return {name: saved for name, saved in names.items() if architecture.is_in_encoder(name)}
