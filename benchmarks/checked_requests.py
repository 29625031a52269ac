"""Builds requests that carry a check of their own answer."""

import io
import itertools
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import skimage.data
from numpy.typing import NDArray
from PIL import Image

from benchmarks import corpus, hub, references
from benchmarks.checkpoints import RESNET
from benchmarks.load import BenchmarkError, CheckedRequest

SAME_COSINE = 0.9999
SAME_SCORE = 0.02
SUBJECTS = "chelsea", "coffee", "rocket", "astronaut", "hubble_deep_field", "retina"

Check = Callable[[Any], bool]


def of_json(model: str, inputs: object, is_right: Check | None) -> CheckedRequest:
    return CheckedRequest(model, json.dumps({"inputs": inputs}).encode(), is_right)


def of_text(
    model: str, text: str | list[str], vector: NDArray[np.float32], cosine: float = SAME_COSINE
) -> CheckedRequest:
    """Return a request for an embedding, which must be within `cosine` of `vector`."""
    return of_json(model, text, partial(is_near, vector, cosine))


def of_openai_list(
    model: str, texts: list[str], vectors: NDArray[np.float32], cosine: float = SAME_COSINE
) -> CheckedRequest:
    """Return a request to `/v1/embeddings`, whose vectors must come in the order of the texts."""

    def is_right(answer: Any) -> bool:
        is_numbered = [each["index"] for each in answer["data"]] == list(range(len(texts)))
        return is_numbered and is_near(vectors, cosine, [each["embedding"] for each in answer["data"]])

    body = json.dumps({"model": model, "input": texts, "encoding_format": "float"}).encode()
    return CheckedRequest(model, body, is_right, path="/v1/embeddings")


def is_near(vectors: NDArray[np.float32], cosine: float, answer: Any) -> bool:
    given = np.array(answer, np.float32)
    if given.shape != vectors.shape:
        return False
    # Distance is compared instead of angle, because the answer must also have unit length.
    return bool(np.square(given - vectors).sum(-1).max() <= 2 * (1 - cosine))


def require_distinct(vectors: Sequence[NDArray[np.float32]]) -> None:
    """Raise BenchmarkError if one model's embedding of a text would pass as another model's."""
    closest = max(np.max((one * other).sum(-1)) for one, other in itertools.combinations(vectors, 2))
    if closest >= SAME_COSINE:
        raise BenchmarkError(f"two of the models cannot be told apart: a cosine of {closest:.5f}")


def of_files(model: str, files: Sequence[tuple[bytes, Check]], count: int) -> CheckedRequest:
    """Return one request that holds `count` JPEGs, cycling through `files`."""
    chosen = [files[at % len(files)] for at in range(count)]
    form = httpx.Request("POST", "/", files=[("file", ("photo.jpg", content)) for content, _ in chosen])

    def is_right(answer: Any) -> bool:
        answers = answer if count > 1 else [answer]
        return all(check(each) for (_, check), each in zip(chosen, answers, strict=True))

    return CheckedRequest(model, form.read(), is_right, form.headers["content-type"])


def short_texts() -> list[str]:
    """Return short texts. They are answered fastest, so they show a delay most clearly."""
    return [text for text in corpus.texts() if len(text.split()) <= 20][:200]


def for_embedder(model: str, repo: str) -> list[CheckedRequest]:
    texts = short_texts()
    (vectors,) = references.vectors([hub.folder(repo)], texts)
    return [of_text(model, text, vector) for text, vector in zip(texts, vectors, strict=True)]


def for_resnet(model: str, count: int) -> CheckedRequest:
    """Return one request to ResNet-50 that holds `count` small photos."""
    return of_files(model, _with_label_checks(photos((256, 256), quality=80), hub.folder(RESNET)), count)


def large_photos(
    model: str, checkpoint: Path | None = None, score: float = SAME_SCORE
) -> list[CheckedRequest]:
    """Return a request for each subject, whose whole body is a 1280 by 960 JPEG. The default is ResNet-50."""
    images = photos((1280, 960), quality=90, subjects=SUBJECTS)
    return [
        CheckedRequest(model, image, is_right, "image/jpeg")
        for image, is_right in _with_label_checks(images, checkpoint or hub.folder(RESNET), score)
    ]


def _with_label_checks(
    images: Sequence[bytes], checkpoint: Path, score: float = SAME_SCORE
) -> list[tuple[bytes, Check]]:
    labels = references.best_labels(checkpoint, images)
    return [
        (image, partial(ranks_first, best, score=score)) for image, best in zip(images, labels, strict=True)
    ]


def photos(size: tuple[int, int], quality: int, subjects: Sequence[str] = SUBJECTS[:3]) -> list[bytes]:
    """Return sample photos as JPEGs. By default they show a cat, a cup and a rocket."""
    files = []
    for pixels in (getattr(skimage.data, subject)() for subject in subjects):
        file = io.BytesIO()
        Image.fromarray(pixels).resize(size).save(file, "JPEG", quality=quality, optimize=True)
        files.append(file.getvalue())
    return files


def ranks_first(best: dict[str, Any], answer: Any, score: float = SAME_SCORE) -> bool:
    """Return whether an answer's top label is the reference's, with a score within `score` of it."""
    return answer[0]["label"] == best["label"] and abs(answer[0]["score"] - best["score"]) <= score
