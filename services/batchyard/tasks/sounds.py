"""Turns samples of sound into a checkpoint's features."""

from functools import cached_property
from typing import Any

from batchyard.tasks.builtin import BuiltinProcessor
from batchyard.tasks.remote_code import from_pretrained


class SoundProcessor(BuiltinProcessor):
    """The base of the processors that take audio."""

    def warm(self) -> None:
        _ = self.features

    @cached_property
    def features(self) -> Any:
        with from_pretrained("feature extractor", self.context.path, self.trusted) as options:
            from transformers import AutoFeatureExtractor

            return AutoFeatureExtractor.from_pretrained(self.context.path, **options)
