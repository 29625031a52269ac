"""`audio-classification`: gives a recording's labels, of those that the checkpoint was trained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Item, Request
from batchyard.errors import InvalidInput
from batchyard.messages import TRUNCATED
from batchyard.tasks.base import labels
from batchyard.tasks.base.batching import CALL_LIMITS, collate, plan_calls
from batchyard.tasks.base.parameters import check_names, read_flag
from batchyard.tasks.base.pipeline_steps import Finished, SteppedPipelineModel
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.known_keys import model_types_for
from batchyard.tasks.checkpoints.parts import load_part
from batchyard.tasks.descriptor import AUDIO, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_audio import read_audio

_MODEL_TYPES = model_types_for("AUDIO_CLASSIFICATION")

TASK = Task(
    name="audio-classification",
    architecture="For(Audio|Sequence)Classification",
    implementations=(
        Implementation(
            "audio.classification:AudioClassificationProcessor",
            "audio.classification:AudioClassificationModel",
            model_types=_MODEL_TYPES,
        ),
    ),
    inputs=(AUDIO,),
    sample=SampleRequest(file="sound.wav"),
    comparison="labels",
)

LONGEST_SECONDS = 60
"""The limit for a network that takes any length. It hears all at once, so its cost grows with the square."""
SHORTEST_SECONDS = 0.1

_AST_FRAME, _AST_HOP = 400, 160
"""The samples in one frame of AST's spectrogram, and from one frame to the next."""
_VALUES_PER_TOKEN = 320
"""About this many samples or features cost as much as one token of text."""
_FUNCTIONS = {"regression": "none", "multi_label_classification": "sigmoid"}


class AudioClassificationProcessor(BuiltinProcessor):
    parts = ("feature_extractor",)

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._labels = labels.Labels(context.path)
        config = read_config(context.path / "config.json")
        self._is_ast = config["model_type"] == "audio-spectrogram-transformer"
        self._function = _FUNCTIONS.get(config.get("problem_type") or "", "softmax")

    def warm(self) -> None:
        _ = self._features

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, (*labels.PARAMETERS, "truncate"))
        labels.check(request.parameters)
        may_truncate = read_flag(request.parameters, "truncate")
        rate, most = self._features.sampling_rate, self._max_samples()
        samples = read_audio(request.inputs, rate)
        if len(samples) < SHORTEST_SECONDS * rate:
            raise InvalidInput(f"the audio must last at least {SHORTEST_SECONDS} s")
        if len(samples) > most:
            if not may_truncate:
                raise InvalidInput(
                    f"the audio lasts {len(samples) / rate:.2f} s, and this model hears {most / rate:.2f} s:"
                    " send it in parts, or set truncate to classify its start"
                )
            request.state[TRUNCATED] = True
        features = self._features(samples[:most], sampling_rate=rate, return_tensors="np")
        return {name: tensor[0] for name, tensor in features.items()}

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        function = request.parameters.get("function_to_apply") or self._function
        return self._labels.rank(
            outputs["logits"], request.parameters | {"function_to_apply": function}, None
        )

    @cached_property
    def _features(self) -> Any:
        return load_part("feature_extractor", self.context.path, self.trusted)

    def _max_samples(self) -> int:
        """Return how much the model hears. AST's and Whisper's feature extractors would drop the rest."""
        if self._is_ast:
            return int(_AST_FRAME + _AST_HOP * self._features.max_length - 1)
        return int(getattr(self._features, "n_samples", LONGEST_SECONDS * self._features.sampling_rate))


class AudioClassificationModel(SteppedPipelineModel):
    task = "audio-classification"
    auto_class = "AutoModelForAudioClassification"
    parts = ("feature_extractor",)
    # This vector replaces masked frames, which happens only in training.
    optional_weights = tuple(f"{each.replace('-', '_')}.masked_spec_embed" for each in _MODEL_TYPES)

    def calls(self, batch: Sequence[Item]) -> Iterator[Finished]:
        """Run recordings together only if their features have one shape. Padding would change the scores."""
        limits = CALL_LIMITS[self.context.device]
        largest = max(tensor.size for item in batch for tensor in item.values())
        at_once = max(limits.tokens * _VALUES_PER_TOKEN // largest, 1)
        for call in plan_calls(batch, replace(limits, images=at_once)):
            logits = self.finite(self.forward(collate([batch[index] for index in call])).logits).numpy()
            yield {index: {"logits": np.array(row)} for index, row in zip(call, logits, strict=True)}
