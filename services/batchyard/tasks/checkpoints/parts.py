"""Checks and loads the parts of a checkpoint that prepare its inputs, such as its tokenizer."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from batchyard.errors import LoadError
from batchyard.tasks.checkpoints.config import missing_package_error, read_config
from batchyard.tasks.checkpoints.remote_code import pretrained_options, untrusted_code_error
from batchyard.tasks.checkpoints.timm_config import is_timm
from batchyard.tasks.checkpoints.vocabularies import share_vocabulary

Part = Literal["tokenizer", "image_processor", "feature_extractor"]
"""transformers' names for the parts. A feature extractor prepares audio."""

PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

_VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab*", "*.model", "*.tokenizer", "*.tiktoken")
_WITHOUT_VOCABULARY = ("byt5", "canine", "perceiver")
"""The tokenizers of these families read bytes or characters, so they have no files."""
_OPTIONAL_PACKAGES = ("torchvision", "torchaudio")


def require_files(part: Part, folder: Path) -> None:
    """Raise LoadError if the folder lacks a part's files. This imports no library."""
    if part == "tokenizer" and not _has_tokenizer(folder):  # transformers would make one up, with no words.
        raise LoadError(f"the checkpoint has no tokenizer files in {folder}")
    if part != "tokenizer" and not _has_preprocessor(folder):
        raise LoadError(f"the checkpoint has no preprocessor_config.json in {folder}")


def _has_preprocessor(folder: Path) -> bool:
    """A timm checkpoint keeps these settings in its config.json."""
    has_file = any((folder / name).exists() for name in PREPROCESSOR_FILES)
    return has_file or is_timm(read_config(folder / "config.json"))


def _has_tokenizer(folder: Path) -> bool:
    if any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        return True
    config = read_config(folder / "config.json", required=False)
    config |= read_config(folder / "tokenizer_config.json", required=False)
    name = str(config.get("tokenizer_class") or config.get("model_type"))
    return name.lower().startswith(_WITHOUT_VOCABULARY) or "Tokenizer" in str(config.get("auto_map"))


def load_part(part: Part, folder: Path, trusted: bool, **settings: Any) -> Any:
    """Load a part, with any further settings for its `from_pretrained`. Raises LoadError."""
    require_files(part, folder)
    # Workers scale by processes. Otherwise each of them would start a thread for every core of its node.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with pretrained_options(part.replace("_", " "), folder, trusted) as options:
        import transformers

        if part == "tokenizer" and not trusted:
            config = read_config(folder / "tokenizer_config.json", required=False)
            name = str(config.get("tokenizer_class")).removesuffix("Fast")
            if "Tokenizer" in str(config.get("auto_map")) and not hasattr(transformers, name):
                raise untrusted_code_error("tokenizer")  # transformers would use a generic one.
        try:
            auto_class = getattr(transformers, f"Auto{part.title().replace('_', '')}")
            loaded = auto_class.from_pretrained(folder, **options, **settings)
        except (ImportError, ValueError) as error:
            named = (each for each in _OPTIONAL_PACKAGES if each in str(error).lower())
            if missing := next((each for each in named if not find_spec(each)), None):
                raise missing_package_error(missing) from None
            raise
    if part == "tokenizer":
        share_vocabulary(loaded)
    return loaded
