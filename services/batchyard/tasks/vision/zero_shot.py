"""`zero-shot-image-classification`: scores an image against labels that the caller chooses."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from batchyard.errors import InvalidInput
from batchyard.tasks.base.candidate_labels import fill_template
from batchyard.tasks.base.labels import sigmoid, softmax
from batchyard.tasks.base.parameters import read_strings
from batchyard.tasks.checkpoints.known_keys import model_types_for
from batchyard.tasks.descriptor import IMAGE_WITH_LABELS, TEXT, Implementation, SampleRequest, Task

_EMBEDDERS = ("clip", "siglip", "siglip2", "metaclip_2", "chinese_clip", "altclip", "align")
"""The model types that embed texts and images in one space, and so also classify zero-shot."""


def clip_implementations(
    processor: str, embeds: tuple[Literal["text", "image"], ...] = ()
) -> tuple[Implementation, ...]:
    """Return both paths of a task that CLIP can do, given the name of its processor on the fast path."""
    types = _EMBEDDERS if embeds else model_types_for("ZERO_SHOT_IMAGE_CLASSIFICATION")
    classes = (
        (f"vision.clip:{processor}", "vision.clip:ClipModel"),
        (f"vision.clip_library:Library{processor}", "vision.clip_library:LibraryClipModel"),
    )
    return tuple(Implementation(*each, model_types=types, embeds=embeds) for each in classes)


TASK = Task(
    name="zero-shot-image-classification",
    implementations=clip_implementations("ZeroShotProcessor"),
    inputs=(IMAGE_WITH_LABELS, TEXT),
    sample=SampleRequest(file="photo.jpg", parameters={"candidate_labels": ["cat", "dog"]}),
    comparison="labels",
)

PARAMETERS = ("candidate_labels", "hypothesis_template")

_TEMPLATE = "This is a photo of {}."


def hypotheses(parameters: Mapping[str, Any], *, required: bool) -> list[str] | None:
    """Return the text to embed for each label, or None if the caller wants a vector and not labels."""
    labels, template = read_strings(parameters, "candidate_labels"), parameters.get("hypothesis_template")
    if labels is None:
        if required or template is not None:
            raise InvalidInput(
                'give the labels to choose from: "parameters": {"candidate_labels": ["…", "…"]}'
            )
        return None
    return fill_template(labels, parameters, _TEMPLATE)


def rank(labels: Sequence[str], logits: NDArray[Any], *, independent: bool) -> list[dict[str, Any]]:
    """Return the labels, best first. SigLIP's scores are `independent`, so they do not add up to one."""
    scores = (sigmoid if independent else softmax)(logits.astype(np.float64))
    return [{"label": labels[at], "score": float(scores[at])} for at in np.argsort(-logits, kind="stable")]
