"""Makes copies of MiniLM that differ from each other as fine-tuned ones would."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks import hub
from benchmarks.checkpoints import MINILM
from benchmarks.paths import BUILD_DIR

NOISE = 0.05


def tuned_minilm(number: int) -> Path:
    """Return the folder of a copy with seeded noise in each matrix, so that its embeddings are unique."""
    folder = BUILD_DIR / "checkpoints" / f"minilm-{number}"
    if not folder.exists():
        draft, random = folder.with_suffix(".draft"), np.random.default_rng(number)
        shutil.copytree(hub.folder(MINILM), draft, copy_function=shutil.copyfile, dirs_exist_ok=True)
        weights = safetensors.numpy.load_file(draft / "model.safetensors")
        for name, tensor in weights.items():
            if tensor.ndim == 2 and tensor.dtype == np.float32:
                noise = random.standard_normal(tensor.shape, np.float32)
                weights[name] = tensor + NOISE * tensor.std() * noise
        safetensors.numpy.save_file(weights, draft / "model.safetensors", {"format": "pt"})
        draft.rename(folder)
    return folder
