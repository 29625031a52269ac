"""Downloads checkpoints into the Hugging Face cache beforehand, so that the run itself needs no network."""

from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download


@cache
def folder(repo: str) -> Path:
    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
