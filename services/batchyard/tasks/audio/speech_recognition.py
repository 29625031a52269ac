"""`automatic-speech-recognition`: turns speech into text, with Whisper or a CTC model."""

from functools import cached_property
from pathlib import Path
from typing import Any

from batchyard.authoring import Request
from batchyard.tasks.base.parameters import read_flag
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.parts import load_part
from batchyard.tasks.descriptor import AUDIO, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_audio import Samples, read_audio

TASK = Task(
    name="automatic-speech-recognition",
    architecture="ForCTC|WhisperForConditionalGeneration",
    implementations=(
        Implementation(
            "audio.whisper:WhisperProcessor", "audio.whisper:WhisperModel", model_types=("whisper",)
        ),
        Implementation(
            "audio.ctc:CtcProcessor",
            "audio.ctc:CtcModel",
            model_types=(
                "wav2vec2",
                "wav2vec2-conformer",
                "hubert",
                "wavlm",
                "data2vec-audio",
                "unispeech",
                "unispeech-sat",
                "sew",
                "sew-d",
            ),
        ),
    ),
    inputs=(AUDIO,),
    sample=SampleRequest(file="speech.wav"),
    comparison="transcript",
)


def read_extractor_config(folder: Path) -> dict[str, Any]:
    """Return the feature extractor's settings, from whichever file the checkpoint keeps them in."""
    processor = read_config(folder / "processor_config.json", required=False)
    nested = processor.get("feature_extractor") or processor.get("audio_processor")
    return nested or read_config(folder / "preprocessor_config.json", required=False)


class AudioProcessor(BuiltinProcessor):
    """The base class of the processors that take audio. `features` is the checkpoint's feature extractor."""

    parts = ("feature_extractor", "tokenizer")

    def warm(self) -> None:
        _ = self.features

    def read_samples(self, request: Request) -> Samples:
        """Decode the recording. With `return_details`, its `duration` goes in the request's state."""
        wants_details, rate = read_flag(request.parameters, "return_details"), self.features.sampling_rate
        samples = read_audio(request.inputs, rate)
        if wants_details:
            request.state["duration"] = round(len(samples) / rate, 3)
        return samples

    @cached_property
    def features(self) -> Any:
        return load_part("feature_extractor", self.context.path, self.trusted)
