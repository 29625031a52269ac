"""Turns a fine-tune into a whole checkpoint with PEFT, so that its task's reference can load it."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from batchyard.sources.file_filter import ADAPTER_FILES
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG, read_config
from batchyard.tasks.finetunes.layout import encoder_folder
from batchyard.tasks.finetunes.tensor_files import weight_files
from batchyard.tasks.loading import FetchedRevision
from batchyard.tools.reference.base import NotComparable


@contextmanager
def whole_checkpoint(fetched: FetchedRevision) -> Iterator[Path]:
    """Yield a folder with a revision's full weights. An adapter is merged into a copy of its base."""
    member, path = fetched.member, fetched.path
    if not fetched.revision.base or not (member or (path / ADAPTER_CONFIG).exists()):
        yield path
        return
    own = member.own if member and member.own else path
    has_adapter = (own / ADAPTER_CONFIG).exists()
    weights = weight_files(member.encoder_folder if member and has_adapter else encoder_folder(own))
    with tempfile.TemporaryDirectory(prefix="batchyard-reference-") as scratch:
        folder = Path(scratch, "checkpoint")
        left_out = shutil.ignore_patterns(ADAPTER_CONFIG, *ADAPTER_FILES)
        shutil.copytree(path, folder, symlinks=True, ignore=left_out)
        for file in weights:
            (folder / file.name).unlink(missing_ok=True)
            (folder / file.name).symlink_to(file.absolute())
        if has_adapter:
            _merge(folder, own, Path(scratch, "merged"), fetched.revision.trust_remote_code)
        yield folder


def _merge(folder: Path, adapter: Path, scratch: Path, trusted: bool) -> None:
    """Replace the links to the base's weights in `folder` by weights that include the adapter."""
    if not find_spec("peft"):
        raise NotComparable("an adapter's reference is PEFT, which is not installed: run `pip install peft`")
    import peft
    import torch
    import transformers

    name = read_config(folder / "config.json")["architectures"][0]
    head = name.rpartition("For")[2] if "For" in name else None
    auto_class = getattr(transformers, f"AutoModelFor{head}", transformers.AutoModel)
    base = auto_class.from_pretrained(
        folder, dtype=torch.float32, ignore_mismatched_sizes=True, trust_remote_code=trusted
    )
    with warnings.catch_warnings():
        # PEFT would otherwise answer as the base does.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(base, str(adapter), torch_device="cpu")
    adapted.merge_and_unload().save_pretrained(scratch)
    for file in weight_files(folder):
        file.unlink()
    for file in weight_files(scratch):
        file.rename(folder / file.name)
