"""Loads a transformers model from a folder, and refuses one that would give random answers."""

from pathlib import Path
from typing import Any

import torch
import transformers

from batchyard.errors import LoadError
from batchyard.tasks.checkpoint import read_config, reading


def load_config(folder: Path) -> Any:
    stated = read_config(folder / "config.json")
    if "auto_map" in stated and stated.get("model_type") not in transformers.CONFIG_MAPPING:
        raise LoadError("the checkpoint needs its own code, which is never run: serve it as a custom model")
    with reading("config.json"):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def load_pretrained(auto_class: Any, folder: Path, unused: tuple[str, ...] = ()) -> Any:
    """`unused` holds the prefixes of weights that may be missing, because no output depends on them."""
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise LoadError(f"the checkpoint has no weights (model.safetensors or pytorch_model.bin) in {folder}")
    transformers.logging.set_verbosity_error()  # its report of unused heads reads like a failure
    transformers.logging.disable_progress_bar()
    config = load_config(folder)
    config.use_cache = False
    with reading("weights"):
        model, report = auto_class.from_pretrained(
            folder, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise LoadError(f"the checkpoint lacks weights that this task needs: {missing[0]}{more}")
    return model
