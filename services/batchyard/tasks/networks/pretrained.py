"""Loads a transformers model from a folder, and refuses one that would give random answers."""

import logging
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from batchyard.errors import LoadError
from batchyard.sources.file_filter import ADAPTER_FILES
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG, read_config
from batchyard.tasks.checkpoints.remote_code import pretrained_options
from batchyard.tasks.checkpoints.timm_import import enable_timm_in_transformers
from batchyard.tasks.checkpoints.weights import onnx_files
from batchyard.tasks.finetunes.tensor_files import Weights
from batchyard.tasks.networks import older_code

log = logging.getLogger(__name__)

_SPARE_WEIGHT = re.compile(
    r"(^|\.)(cls|lm_head|(pre_)?classifier|classification_head|score|qa_outputs|pooler|head|fc|decoder"
    r"|vocab_\w+|\w*predictions|text_model|text_projection|logit_\w+|final_logits_bias|masked_spec_embed"
    r"|position_ids|num_batches_tracked|masked_bias|attn\.bias|inv_freq)(\.|$)"
)
"""Matches the weights of another task's head, and buffers that earlier versions of transformers saved."""


def import_architecture(folder: Path) -> None:
    """Import the checkpoint's model code now. transformers does so lazily, and the first takes seconds."""
    enable_timm_in_transformers()
    for name in read_config(folder / "config.json").get("architectures") or ["PreTrainedModel"]:
        with suppress(Exception):  # Loading will report what is wrong.
            getattr(transformers, name)


def load_config(folder: Path, trusted: bool) -> Any:
    read_config(folder / "config.json")  # This gives plainer errors than the library does.
    with pretrained_options("config.json", folder, trusted) as options:
        return transformers.AutoConfig.from_pretrained(folder, **options)


def load_pretrained(
    auto_class: Any, folder: Path, trusted: bool, precision: str, optional: tuple[str, ...] = ()
) -> Any:
    """Load a model. Weights with a prefix in `optional` may be missing, because no output needs them."""
    model, missing = load_allowing_missing(auto_class, folder, trusted, precision)
    refuse_missing(missing, optional)
    return model


def refuse_missing(names: Iterable[str], optional: tuple[str, ...]) -> None:
    if missing := sorted(name for name in names if not name.startswith(optional)):
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise LoadError(f"the checkpoint lacks weights that this task needs: {missing[0]}{more}")


def load_allowing_missing(
    auto_class: Any, folder: Path, trusted: bool, precision: str
) -> tuple[Any, list[str]]:
    """Return the model, and the names of the weights that were left random.

    transformers casts the weights as it reads them. It knows which layers of a family must stay in float32,
    and it never holds a float32 copy of a 16-bit checkpoint.
    """
    if graph := onnx_files(folder):
        from batchyard.tasks.networks.onnx_weights import OnnxWeights

        return OnnxWeights(graph[0], load_config(folder, trusted), auto_class.__name__), []
    if not any(any(folder.glob(each)) for each in ("*.safetensors", "pytorch_model*.bin", "*.index.json")):
        raise LoadError(f"the checkpoint has no weights (model.safetensors or pytorch_model.bin) in {folder}")
    transformers.logging.set_verbosity_error()  # Its report of unused heads reads like a failure.
    transformers.logging.disable_progress_bar()
    config = load_config(folder, trusted)
    config.use_cache = False
    with pretrained_options("weights", folder, trusted) as options, _without_adapter(folder) as base:
        loaded = auto_class.from_pretrained(
            base,
            config=config,
            dtype=getattr(torch, precision),
            weights_only=True,
            output_loading_info=True,
            # An adapter's head may have another number of labels than the head that it replaces.
            **({"ignore_mismatched_sizes": True} if base != folder else {}),
            **options,
        )
        # A checkpoint's own class may read the weights in its own way, and report nothing.
        model, report = loaded if isinstance(loaded, tuple) else (loaded, defaultdict(list))
        older_code.repair(model)
        missing = list(report["missing_keys"])
        if base != folder:
            missing = _add_adapter(
                model, folder, [*missing, *(each[0] for each in report["mismatched_keys"])]
            )
    if unused := sorted(name for name in report["unexpected_keys"] if not _SPARE_WEIGHT.search(name)):
        message = "%s does not use %d of the weights in %s, such as %s: it may be meant for another class"
        log.warning(message, type(model).__name__, len(unused), folder, unused[0])
    return model, missing


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """Yield a view of the folder with no adapter. With one, transformers hides the base's missing weights."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="batchyard-base-") as view:
        for file in folder.absolute().iterdir():
            if file.name != ADAPTER_CONFIG:
                Path(view, file.name).symlink_to(file)
        yield Path(view)


def _add_adapter(model: Any, folder: Path, missing: list[str]) -> list[str]:
    """Load the folder's adapter, and return the weights that are still missing. It may bring a whole head."""
    report = model.load_adapter(str(folder))
    magnitudes = load_dora_magnitudes(model, folder)
    unplaced = (name for name in report.unexpected_keys if f"{name}.weight" not in magnitudes)
    if unused := sorted(name for name in unplaced if "lora_" in name):
        raise LoadError(f"the adapter does not fit its base, which has no place for {unused[0][:200]}")
    marker = ".modules_to_save.default"
    replaced = {name.replace(marker, "") for name in model.state_dict() if marker in name}
    return [*(name for name in missing if name not in replaced), *(set(report.missing_keys) - magnitudes)]


def load_dora_magnitudes(model: Any, folder: Path) -> set[str]:
    """Load the magnitudes of the folder's adapter, if it uses DoRA, and return their parameters' names.

    PEFT saves them without the `.weight` that ends those names, so transformers does not find them.
    """
    wanted = {name: each for name, each in model.named_parameters() if ".lora_magnitude_vector." in name}
    if not wanted:
        return set()
    weights, loaded = (
        Weights([folder / each for each in ADAPTER_FILES if (folder / each).exists()][:1]),
        set(),
    )
    for name, parameter in wanted.items():
        saved = f"base_model.model.{name.removesuffix('.default.weight')}"
        if weights.shapes.get(saved) == tuple(parameter.shape):
            parameter.data = torch.tensor(weights.read(saved)).to(parameter)
            parameter._is_hf_initialized = True  # transformers marks each weight that it has read.
            loaded.add(name)
    return loaded
