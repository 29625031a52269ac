"""The layers and heads of each model type whose encoder can be shared.

The table lets an adapter be checked and loaded from config.json alone, without importing transformers.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

Config = Mapping[str, Any]
HeadKind = Literal["embedding", "sequence", "token", "image", "image-embedding"]

_ANY_HEAD = re.compile(
    r"(cls|lm_head|(pre_)?classifier|score|qa_outputs|pooler|head|decoder|vocab_\w+|\w+_predictions)\."
)
_OLD_NORM = {"gamma": "weight", "beta": "bias"}


class HeadLayer(NamedTuple):
    """A Linear layer of a head with the activation after it, or a LayerNorm if `norm_eps` is set."""

    name: str
    activation: str = "identity"
    has_bias: bool = True
    norm_eps: float | None = None


Heads = Mapping[HeadKind, tuple[HeadLayer, ...]]


@dataclass(frozen=True)
class Architecture:
    prefix: str
    """The name under which a model with a head holds its encoder."""
    roots: tuple[str, ...]
    """The encoder's top-level modules, without its pooler."""
    layers: str
    """The name of the list of layers."""
    linears: Mapping[str, tuple[str, str]]
    """The Linear modules of one layer, with the names of their input and output widths."""
    defaults: Config
    """Every setting that changes the encoder's output, with the value that transformers gives it."""
    heads: Callable[[Config], Heads]
    size_keys: tuple[str, str, str] = ("num_hidden_layers", "hidden_size", "intermediate_size")
    old_names: tuple[tuple[str, str], ...] = ()
    """The parts of names that transformers has since changed, in the order in which to replace them."""

    @property
    def takes_images(self) -> bool:
        return "image_size" in self.defaults

    @property
    def takes_token_types(self) -> bool:
        return "type_vocab_size" in self.defaults

    def settings(self, config: Config) -> dict[str, Any]:
        """Return the settings that decide the encoder's output, in a form that can be compared."""
        settings = {key: config.get(key, default) for key, default in self.defaults.items()}
        return settings | _modernbert_attention(config) if "local_attention" in settings else settings

    def hidden_size(self, config: Config) -> int:
        return int(self.settings(config)[self.size_keys[1]])

    def linear_sizes(self, config: Config) -> dict[str, tuple[int, int]]:
        """Return the input and output widths of every Linear module in the encoder, in order."""
        count, hidden, inner = map(self.settings(config).__getitem__, self.size_keys)
        widths = {"hidden": hidden, "3 hidden": 3 * hidden, "inner": inner, "2 inner": 2 * inner}
        embedded = self.settings(config).get("embedding_size", hidden)  # ELECTRA's may be narrower.
        projection = {} if embedded == hidden else {"embeddings_project": (embedded, hidden)}
        return projection | {
            f"{self.layers}.{layer}.{name}": (widths[inputs], widths[outputs])
            for layer in range(count)
            for name, (inputs, outputs) in self.linears.items()
        }

    def plain_name(self, saved: str) -> str:
        """Return a module's or a tensor's name as the bare encoder has it now, or as its head has it."""
        name = saved.removeprefix(f"{self.prefix}.")
        for old, new in self.old_names:
            name = name.replace(old, new)
        module, _, last = name.rpartition(".")
        return f"{module}.{_OLD_NORM[last]}" if last in _OLD_NORM else name

    def old_name(self, name: str) -> str:
        """Return the name that a module of the bare encoder had in transformers 4."""
        for old, new in self.old_names:
            name = name.replace(new, old)
        return name

    def is_in_encoder(self, name: str) -> bool:
        return name.partition(".")[0] in self.roots


def is_in_a_head(name: str) -> bool:
    """Return whether a plain name belongs to the head of any task, even one that is only for training."""
    return bool(_ANY_HEAD.match(f"{name}."))


def find(config: Config) -> Architecture | None:
    return ARCHITECTURES.get(str(config.get("model_type")))


def _modernbert_attention(config: Config) -> dict[str, Any]:
    """Read the settings that transformers 4 and 5 save in different forms."""
    every, count = config.get("global_attn_every_n_layers", 3), config.get("num_hidden_layers", 22)
    thetas = {
        "full_attention": config.get("global_rope_theta", 160_000.0),
        "sliding_attention": config.get("local_rope_theta", 10_000.0),
    }
    return {
        "layer_types": config.get("layer_types")
        or ["sliding_attention" if layer % every else "full_attention" for layer in range(count)],
        "rope_parameters": config.get("rope_parameters")
        or {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()},
    }


def _text_heads(*sequence: HeadLayer) -> Callable[[Config], Heads]:
    return lambda config: {"embedding": (), "sequence": sequence, "token": (HeadLayer("classifier"),)}


def _modernbert_heads(config: Config) -> Heads:
    activation, eps = config.get("classifier_activation", "gelu"), config.get("norm_eps", 1e-5)
    layers = (
        HeadLayer("head.dense", activation, config.get("classifier_bias", False)),
        HeadLayer("head.norm", has_bias=config.get("norm_bias", False), norm_eps=eps),
        HeadLayer("classifier"),
    )
    return {"embedding": (), "sequence": layers, "token": layers}


def _vit_heads(config: Config) -> Heads:
    pooler = HeadLayer("pooler.dense", config.get("pooler_act", "tanh"))
    return {"image": (HeadLayer("classifier"),), "image-embedding": (pooler,)}


def _linears(*attention: str, up: str, down: str) -> dict[str, tuple[str, str]]:
    return dict.fromkeys(attention, ("hidden", "hidden")) | {
        up: ("hidden", "inner"),
        down: ("inner", "hidden"),
    }


_TRANSFORMER = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}
_BERT = Architecture(
    prefix="bert",
    roots=("embeddings", "embeddings_project", "encoder"),
    layers="encoder.layer",
    linears=_linears(
        *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
        up="intermediate.dense",
        down="output.dense",
    ),
    defaults=_TRANSFORMER
    | {"vocab_size": 30522, "max_position_embeddings": 512, "type_vocab_size": 2}
    | {"position_embedding_type": "absolute", "is_decoder": False},
    heads=_text_heads(HeadLayer("pooler.dense", "tanh"), HeadLayer("classifier")),
)
_ROBERTA = replace(
    _BERT,
    prefix="roberta",
    defaults={**_BERT.defaults, "pad_token_id": 1},  # Its positions start after this id.
    heads=_text_heads(HeadLayer("classifier.dense", "tanh"), HeadLayer("classifier.out_proj")),
)

ARCHITECTURES = {
    "bert": _BERT,
    "roberta": replace(_ROBERTA, defaults={**_ROBERTA.defaults, "vocab_size": 50265}),
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "electra": replace(
        _BERT,
        prefix="electra",
        defaults={**_BERT.defaults, "embedding_size": 128}
        | {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4},
        heads=_text_heads(HeadLayer("classifier.dense", "gelu"), HeadLayer("classifier.out_proj")),
    ),
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet",
        linears=_linears(
            *(f"attention.attn.{each}" for each in "qkvo"), up="intermediate.dense", down="output.dense"
        ),
        defaults=_TRANSFORMER
        | {"vocab_size": 30527, "max_position_embeddings": 512, "relative_attention_num_buckets": 32},
    ),
    "distilbert": Architecture(
        prefix="distilbert",
        roots=("embeddings", "transformer"),
        layers="transformer.layer",
        linears=_linears(
            *(f"attention.{each}_lin" for each in ("q", "k", "v", "out")), up="ffn.lin1", down="ffn.lin2"
        ),
        defaults={"n_layers": 6, "dim": 768, "hidden_dim": 3072, "n_heads": 12, "activation": "gelu"}
        | {"vocab_size": 30522, "max_position_embeddings": 512},
        heads=_text_heads(HeadLayer("pre_classifier", "relu"), HeadLayer("classifier")),
        size_keys=("n_layers", "dim", "hidden_dim"),
    ),
    "modernbert": Architecture(
        prefix="model",
        roots=("embeddings", "layers", "final_norm"),
        layers="layers",
        linears={
            "attn.Wqkv": ("hidden", "3 hidden"),
            "attn.Wo": ("hidden", "hidden"),
            "mlp.Wi": ("hidden", "2 inner"),
            "mlp.Wo": ("inner", "hidden"),
        },
        defaults={"num_hidden_layers": 22, "hidden_size": 768, "intermediate_size": 1152}
        | {"num_attention_heads": 12, "hidden_activation": "gelu", "local_attention": 128}
        | {"norm_eps": 1e-5, "norm_bias": False, "attention_bias": False, "mlp_bias": False}
        | {"vocab_size": 50368, "max_position_embeddings": 8192},
        heads=_modernbert_heads,
    ),
    "vit": Architecture(
        prefix="vit",
        roots=("embeddings", "layers", "layernorm"),
        layers="layers",
        linears=_linears(*(f"attention.{each}_proj" for each in "qkvo"), up="mlp.fc1", down="mlp.fc2"),
        defaults=_TRANSFORMER | {"image_size": 224, "patch_size": 16, "num_channels": 3, "qkv_bias": True},
        heads=_vit_heads,
        old_names=(
            ("encoder.layer.", "layers."),
            ("attention.attention.query", "attention.q_proj"),
            ("attention.attention.key", "attention.k_proj"),
            ("attention.attention.value", "attention.v_proj"),
            ("attention.output.dense", "attention.o_proj"),
            ("intermediate.dense", "mlp.fc1"),
            ("output.dense", "mlp.fc2"),
        ),
    ),
}


def image_shape(architecture: Architecture, config: Config) -> tuple[int, ...]:
    """Return the channels, height and width of the only images that the encoder takes."""
    settings = architecture.settings(config)
    size = settings["image_size"]
    return settings["num_channels"], *((size, size) if isinstance(size, int) else size)
