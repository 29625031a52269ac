"""Fills the folder behind the suite's PVC: `python -m tests.e2e.fill_claim FOLDER`. Pods may reach no hub."""

import json
import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import stand_ins, tiny_fine_tunes

REPOSITORY = "microsoft/resnet-50"
FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
SWAPPED = "swapped-labels"
"""The same checkpoint with its labels in reverse order."""
DISKS = ("downloads", "new-disk")
"""Empty folders that no pod's user may write to, like a cloud's new disks."""
ADAPTERS = 200
"""How many fine-tunes share a pool. The claim has one more, for an update."""


def fill(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(Path(__file__).with_name("claim"), folder, ignore=shutil.ignore_patterns("__pycache__"))
    checkpoint = folder / REPOSITORY
    checkpoint.mkdir(parents=True)
    for name in FILES:
        shutil.copyfile(hf_hub_download(REPOSITORY, name), checkpoint / name)
    _swap_labels(checkpoint, folder / SWAPPED)
    shutil.copytree(stand_ins.tiny_bert(), folder / "tiny-bert")
    for adapter in tiny_fine_tunes.folders(ADAPTERS + 1):
        shutil.copytree(adapter, folder / "adapters" / adapter.name)
    for name in DISKS:
        (folder / name).mkdir()
    for path in (folder, *folder.rglob("*")):  # Pods run as another user, so our umask must not apply.
        path.chmod(0o755 if path.is_dir() else 0o644)


def _swap_labels(checkpoint: Path, copy: Path) -> None:
    shutil.copytree(checkpoint, copy)
    config = json.loads((copy / "config.json").read_text())
    labels = dict(zip(config["id2label"], reversed(config["id2label"].values()), strict=True))
    config |= {"id2label": labels, "label2id": {label: int(id) for id, label in labels.items()}}
    (copy / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    fill(Path(sys.argv[1]))
