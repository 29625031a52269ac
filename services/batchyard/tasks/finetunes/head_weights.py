"""Builds a fine-tune's head from its own tensors, and from the base's for the layers that it left alone."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from batchyard.errors import LoadError
from batchyard.tasks.base import vectors
from batchyard.tasks.checkpoints import sentence_config
from batchyard.tasks.checkpoints.sentence_modules import SentenceModule
from batchyard.tasks.finetunes import heads
from batchyard.tasks.finetunes.architectures import Architecture, Config, HeadKind, HeadLayer
from batchyard.tasks.finetunes.encoder import file_identity
from batchyard.tasks.finetunes.heads import Head, Layer
from batchyard.tasks.finetunes.tensor_files import Array, open_weights, require_finite, weight_files

_HEAD_MODULES = ("pooler.", "head.", "pre_classifier.", "classifier.")


class SharedTensors(dict[str, Array]):
    """Tensors of which a process holds one copy, however many heads use them."""


_shared = WeakValueDictionary[object, SharedTensors]()
_shared_lock = threading.Lock()


def shared_tensors(folder: Path, architecture: Architecture | None = None) -> SharedTensors:
    """Return the tensors of a base's heads by their plain names, or all those of a Dense module's folder.

    They are read only if no caller still has the result of an earlier call for the same files.
    """
    key = tuple(map(file_identity, weight_files(folder)))
    with _shared_lock:
        if (found := _shared.get(key)) is not None:
            return found
    weights, tensors = open_weights(folder), SharedTensors()
    for saved in weights.shapes:
        name = architecture.plain_name(saved) if architecture else saved
        if not architecture or name.startswith(_HEAD_MODULES):
            tensors[name] = weights.read(saved)
    with _shared_lock:
        return _shared.setdefault(key, tensors)


@dataclass
class HeadWeights:
    """The tensors from which one head is built, by their plain names."""

    tensors: Mapping[str, Array]
    factors: Mapping[str, tuple[Array, Array]] = field(default_factory=dict)
    shared: list[SharedTensors] = field(default_factory=list)
    """The shared tensors that the head keeps alive, so that other heads find the same copies."""


def objection(kind: HeadKind, architecture: Architecture, config: Config, path: Path) -> str | None:
    """Return the reason why NumPy cannot run the head in `path`, or None. This reads only configuration."""
    if (layers := architecture.heads(config).get(kind)) is None:
        return f"a shared {config['model_type']} encoder has no head for this task"
    activations = [layer.activation for layer in layers]
    if kind == "embedding":
        activations += [_activation(each) for each in sentence_config.read(path).head if each.kind == "Dense"]
    unknown = next((each for each in activations if each not in heads.ACTIVATIONS), None)
    return unknown and f"its head has the activation {unknown[:80]}"


def tensor_names(layers: Collection[HeadLayer]) -> Iterator[str]:
    for layer in layers:
        yield f"{layer.name}.weight"
        if layer.has_bias:
            yield f"{layer.name}.bias"


def build(
    kind: HeadKind, architecture: Architecture, config: Config, path: Path, weights: HeadWeights
) -> Head:
    """Build a head whose tensors are all in `weights`. Raises LoadError if their shapes do not fit."""
    width, layers = architecture.hidden_size(config), list[Layer]()
    if kind == "embedding":
        return _sentence_head(sentence_config.read(path), width, weights)
    for layer in architecture.heads(config)[kind]:
        # A ViT that was saved as a classifier has no pooler, and embeds an image as its first token.
        if kind != "image-embedding" or f"{layer.name}.weight" in weights.tensors:
            built, width = _layer(layer, width, weights.tensors, weights.factors.get(layer.name))
            layers.append(built)
    averages = config["model_type"] == "modernbert" and config.get("classifier_pooling") == "mean"
    pooling = () if kind == "token" else ("mean",) if averages else ("cls",)
    return Head("embedding" if kind == "image-embedding" else "logits", pooling, layers)


def _sentence_head(config: sentence_config.SentenceConfig, hidden: int, weights: HeadWeights) -> Head:
    width, layers = hidden * len(config.pooling), list[Layer]()
    for module in config.head:
        if module.kind == "Normalize":
            layers.append(vectors.unit)
            continue
        weights.shared.append(tensors := shared_tensors(module.folder))
        linear = HeadLayer("linear", _activation(module), module.config.get("bias", True))
        dense, outputs = _layer(linear, width, tensors)
        if module.config.get("use_residual"):
            shortcut: Callable[[Array], Array] = heads.ACTIVATIONS["identity"]
            if outputs != width:
                shortcut, _ = _layer(HeadLayer("residual", has_bias=False), width, tensors)
            dense = heads.Residual(dense, shortcut)
        layers.append(dense)
        width = outputs
    return Head("embedding", config.pooling, layers)


def _activation(dense: SentenceModule) -> str:
    return str(dense.config.get("activation_function", "Tanh")).rpartition(".")[2].lower()


def _layer(
    layer: HeadLayer, width: int, tensors: Mapping[str, Array], factors: tuple[Array, Array] | None = None
) -> tuple[Layer, int]:
    """Return a layer that takes `width` values, and the number that it gives."""
    if missing := next((name for name in tensor_names([layer]) if name not in tensors), None):
        raise LoadError(f"the checkpoint lacks weights that this task needs: {missing}")
    weight, *biases = (require_finite(tensors[name], name) for name in tensor_names([layer]))
    bias, is_norm = biases[0] if biases else None, layer.norm_eps is not None
    fits = weight.shape == (width,) if is_norm else weight.shape[1:] == (width,) and weight.size > 0
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    if not fits or (factors and (factors[1].shape[1], len(factors[0])) != weight.shape):
        raise LoadError(
            f"the head does not fit its base: {layer.name} must take {width} values, and its weights have the"
            f" shape {list(weight.shape)} or do not match each other: set spec.base to the checkpoint that it"
            " was trained on"
        )
    if layer.norm_eps is not None:
        return heads.LayerNorm(weight, bias, layer.norm_eps), width
    return heads.Linear(weight, bias, layer.activation, factors), len(weight)
