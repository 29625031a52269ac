"""Builds checkpoints whose networks cost almost nothing, so that only the host's work is left to measure.

Their answers still depend on the input. They are very small cases of stock architectures, because a
classifier with code of its own would take the library path, and such an encoder would never be padded.
"""

import inspect
import json
import multiprocessing
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from hashlib import sha256
from pathlib import Path

from benchmarks import hub
from benchmarks.checkpoints import MINILM, RESNET
from benchmarks.paths import BUILD_DIR

ONE_THREAD = {"BATCHYARD_THREADS": "1"}
"""The setting for a network that costs nothing. Its threads would otherwise busy-wait for each other."""
TOKEN_WIDTH = 8
WORDS = [f"w{number}" for number in range(100)]
"""The vocabulary of `small_encoder` and `tiny_bert`."""


def free_embedder() -> Path:
    """Return MiniLM with no layers. Tokens are 8 numbers wide, and their mean is projected to 384."""
    return built(_free_embedder)


def free_classifier() -> Path:
    """Return ResNet-50's processor and labels, with a ViT of one narrow layer as the network."""
    return built(_free_classifier)


def small_encoder() -> Path:
    """Return a BERT with no layers, and a vocabulary of `WORDS`. Building it needs no download."""
    return built(_small_encoder)


def tiny_bert() -> Path:
    """Return a real BERT of two narrow layers, with a vocabulary of `WORDS`. It needs no download."""
    return built(_tiny_bert)


def built(builder: Callable[..., None], *arguments: object) -> Path:
    """Return a builder's folder, which is kept until its code changes. It is built in another process."""
    code = Path(inspect.getfile(builder)).read_bytes()
    version = sha256(code + repr(arguments).encode()).hexdigest()[:8]
    folder = BUILD_DIR / "stand-ins" / f"{builder.__name__.strip('_')}-{version}"
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_libraries) as process:
            process.submit(builder, draft, *arguments).result()
        draft.rename(folder)
    return folder


def _prepare_libraries() -> None:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)


def _free_embedder(folder: Path) -> None:
    import safetensors.torch
    import torch

    shutil.copytree(hub.folder(MINILM), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    real = json.loads((folder / "config.json").read_text())
    _save_free_encoder(folder, real["vocab_size"])
    update_json(folder / "1_Pooling/config.json", word_embedding_dimension=TOKEN_WIDTH)

    (dense := folder / "2_Dense").mkdir()
    shape = {"in_features": TOKEN_WIDTH, "out_features": real["hidden_size"], "bias": False}
    linear = shape | {"activation_function": "torch.nn.modules.linear.Identity"}
    (dense / "config.json").write_text(json.dumps(linear))
    weights = {"linear.weight": torch.randn(real["hidden_size"], TOKEN_WIDTH)}
    safetensors.torch.save_file(weights, dense / "model.safetensors")

    steps = {"Transformer": "", "Pooling": "1_Pooling", "Dense": dense.name, "Normalize": "3_Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(steps.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def _free_classifier(folder: Path) -> None:
    import transformers

    labels = transformers.AutoConfig.from_pretrained(hub.folder(RESNET)).id2label
    sizes = {"hidden_size": TOKEN_WIDTH, "intermediate_size": TOKEN_WIDTH, "patch_size": 32}
    config = transformers.ViTConfig(
        id2label=labels, num_hidden_layers=1, num_attention_heads=1, initializer_range=0.5, **sizes
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    shutil.copy(hub.folder(RESNET) / "preprocessor_config.json", folder)


def _small_encoder(folder: Path) -> None:
    _save_free_encoder(folder, _save_tokenizer(folder))


def _tiny_bert(folder: Path) -> None:
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=_save_tokenizer(folder), initializer_range=0.2, **sizes)
    transformers.BertModel(config).save_pretrained(folder)


def _save_tokenizer(folder: Path) -> int:
    """Save a tokenizer that knows `WORDS`, and return the size of its vocabulary."""
    import transformers

    tokens = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS
    vocabulary = {token: at for at, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, model_max_length=512).save_pretrained(folder)
    return len(tokens)


def _save_free_encoder(folder: Path, vocabulary_size: int) -> None:
    import transformers

    config = transformers.BertConfig(
        vocab_size=vocabulary_size, hidden_size=TOKEN_WIDTH, num_hidden_layers=0, num_attention_heads=1
    )
    transformers.BertModel(config).save_pretrained(folder)


def update_json(file: Path, **fields: object) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
