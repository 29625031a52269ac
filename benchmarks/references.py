"""Computes the right answers with the checkpoints' own libraries, without using any Batchyard code."""

import hashlib
import io
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.paths import BUILD_DIR


def vectors(folders: Sequence[Path], texts: Sequence[str]) -> NDArray[np.float32]:
    """Return unit-length embeddings, indexed by checkpoint and then by text."""
    return np.array(cached(_embed, list(map(str, folders)), list(texts)), np.float32)


def fine_tune_answers(base: Path, adapters: Sequence[Path | None], texts: Sequence[str]) -> list[list[Any]]:
    """Return PEFT's answers by adapter and then by text: a vector, or a classifier's labels and scores.

    In place of an adapter, None gives the embeddings of the base itself.
    """
    return list(cached(_run_adapters, str(base), [each and str(each) for each in adapters], list(texts)))


def best_labels(folder: Path, images: Sequence[bytes]) -> list[dict[str, Any]]:
    return list(cached(_classify, str(folder), list(images)))


def cached(function: Callable[..., object], *arguments: object) -> Any:
    """Return a function's result, which is cached on disk.

    It runs in a process that then ends, so that the load generator never carries torch's threads and heap.
    """
    key = hashlib.sha256(repr((function.__name__, arguments)).encode()).hexdigest()[:16]
    file = BUILD_DIR / "references" / f"{key}.json"
    if not file.exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence_transformers) as process:
            answers = process.submit(function, *arguments).result()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".draft").write_text(json.dumps(answers))
        file.with_suffix(".draft").rename(file)
    return json.loads(file.read_bytes())


def _silence_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _embed(folders: list[str], texts: list[str]) -> object:
    from sentence_transformers import SentenceTransformer

    models = (SentenceTransformer(folder, device="cpu") for folder in folders)
    return [model.encode(texts, batch_size=8, normalize_embeddings=True).tolist() for model in models]


def _run_adapters(base: str, adapters: list[str | None], texts: list[str]) -> object:
    import safetensors.torch
    import torch
    import transformers
    from peft import PeftModel
    from sentence_transformers import SentenceTransformer

    embedder = SentenceTransformer(base, device="cpu")

    @torch.inference_mode()
    def classify(model: PeftModel) -> object:
        logits = model(**embedder.tokenizer(texts, padding=True, return_tensors="pt")).logits
        return [
            [{"label": model.config.id2label[at], "score": score} for at, score in enumerate(scores)]
            for scores in logits.softmax(-1).tolist()
        ]

    def run(adapter: str | None) -> object:
        if not adapter:
            return embedder.encode(texts, batch_size=4).tolist()
        weights = safetensors.torch.load_file(f"{adapter}/adapter_model.safetensors")
        if (bias := weights.get("base_model.model.classifier.bias")) is not None:
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                base, num_labels=len(bias)
            )
            return classify(PeftModel.from_pretrained(model, adapter))
        adapted = PeftModel.from_pretrained(embedder[0].auto_model, adapter)  # This changes it in place.
        vectors = run(None)
        adapted.unload()
        return vectors

    return [run(adapter) for adapter in adapters]


def _classify(folder: str, images: list[bytes]) -> object:
    import transformers
    from PIL import Image

    classify = transformers.pipeline("image-classification", folder, device="cpu")
    return [classify(Image.open(io.BytesIO(image)))[0] for image in images]
