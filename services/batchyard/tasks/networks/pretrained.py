"""Loads a transformers model from a folder, and refuses one that would give random answers."""

import pickle
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from batchyard.errors import LoadError
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.remote_code import pretrained_options
from batchyard.tasks.checkpoints.timm_import import enable_timm_in_transformers


def import_architecture(folder: Path) -> None:
    """transformers imports a family's code when it is first named, and the first takes seconds."""
    enable_timm_in_transformers()
    for name in read_config(folder / "config.json").get("architectures") or ["PreTrainedModel"]:
        with suppress(Exception):  # the load says what is wrong
            getattr(transformers, name)


def load_config(folder: Path, trusted: bool) -> Any:
    read_config(folder / "config.json")  # its errors are plainer than the library's
    with pretrained_options("config.json", folder, trusted) as options:
        return transformers.AutoConfig.from_pretrained(folder, **options)


def load_pretrained(
    auto_class: Any, folder: Path, trusted: bool, precision: str, unused: tuple[str, ...] = ()
) -> Any:
    """`unused` holds the prefixes of weights that may be missing, because no output depends on them."""
    model, lacking = load_allowing_missing(auto_class, folder, trusted, precision)
    refuse_missing(lacking, unused)
    return model


def refuse_missing(lacking: Iterable[str], unused: tuple[str, ...]) -> None:
    if missing := sorted(name for name in lacking if not name.startswith(unused)):
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise LoadError(f"the checkpoint lacks weights that this task needs: {missing[0]}{more}")


def load_allowing_missing(
    auto_class: Any, folder: Path, trusted: bool, precision: str
) -> tuple[Any, list[str]]:
    """Return the model, and the names of the weights that were left random.

    transformers casts the weights as it reads them. It knows which layers of a family must stay in float32,
    and it never holds a float32 copy of a 16-bit checkpoint.
    """
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise LoadError(f"the checkpoint has no weights (model.safetensors or pytorch_model.bin) in {folder}")
    transformers.logging.set_verbosity_error()  # its report of unused heads reads like a failure
    transformers.logging.disable_progress_bar()
    config = load_config(folder, trusted)
    config.use_cache = False
    with pretrained_options("weights", folder, trusted) as options:
        try:
            model, report = auto_class.from_pretrained(
                folder,
                config=config,
                dtype=getattr(torch, precision),
                weights_only=True,
                output_loading_info=True,
                **options,
            )
        except pickle.UnpicklingError:  # torch's own message advises turning the check off
            raise LoadError(
                "the checkpoint's pickled weights are damaged, or hold more than tensors and could run code:"
                " save them as safetensors"
            ) from None
    return model, list(report["missing_keys"])
