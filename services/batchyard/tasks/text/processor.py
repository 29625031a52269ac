"""The base class of the text processors that need nothing but a tokenizer."""

from functools import cached_property
from pathlib import Path

from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.objections import own_code_objection
from batchyard.tasks.text.tokenizer import Tokenizer, shared_tokenizer


class TextProcessor(BuiltinProcessor):
    """Loads the checkpoint's tokenizer, and objects to a checkpoint that is not a plain text model."""

    parts = ("tokenizer",)

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        found = super().objection(path, trusted) or own_code_objection(path, trusted)
        if not found and "vocab_size" not in read_config(path / "config.json"):
            return "config.json has no vocab_size, so the network is not a plain text model"
        return found

    def warm(self) -> None:
        _ = self.tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return shared_tokenizer(self.context.path, None, self.trusted)
