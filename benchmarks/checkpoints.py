"""The real models that the scenarios serve."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks import hub, servers, workload

MINILM, E5, RESNET = REPOS = workload.MODEL, "intfloat/e5-small-v2", workload.IMAGE_MODEL
KEPT = servers.ROOT / "build" / "bench"
"""What is slow to make, and the same each time. Delete it to start afresh."""
NOISE = 0.05


def tuned_minilm(number: int) -> Path:
    """Stands in for a fine-tuned copy: each matrix has seeded noise, so its vectors are its own."""
    folder = KEPT / "checkpoints" / f"minilm-{number}"
    if not folder.exists():
        draft, random = folder.with_suffix(".draft"), np.random.default_rng(number)
        shutil.copytree(hub.folder(MINILM), draft, copy_function=shutil.copyfile, dirs_exist_ok=True)
        weights = safetensors.numpy.load_file(draft / "model.safetensors")
        for name, tensor in weights.items():
            if tensor.ndim == 2 and tensor.dtype == np.float32:
                weights[name] = tensor + NOISE * tensor.std() * random.standard_normal(
                    tensor.shape, np.float32
                )
        safetensors.numpy.save_file(weights, draft / "model.safetensors", {"format": "pt"})
        draft.rename(folder)
    return folder
