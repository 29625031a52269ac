"""Chooses the files of a fine-tune's folder, in which the processors find an ordinary checkpoint.

The folder links to the base's small files, and to the fine-tune's own in place of those. Adapters that bring
no small files and have the same labels get the same folder.
"""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from batchyard.sources.file_filter import FileFilter, is_configuration
from batchyard.sources.local_files import files_in
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG, read_json
from batchyard.tasks.checkpoints.parts import PREPROCESSOR_FILES
from batchyard.tasks.checkpoints.sentence_modules import TRANSFORMERS, read_modules, read_saved_class
from batchyard.tasks.finetunes import task_config
from batchyard.tasks.finetunes.architectures import Config

Files = dict[str, Path | bytes]

_SENTENCE_TRANSFORMERS_FILE = re.compile(
    r"modules\.json|config_sentence_transformers\.json|sentence_.*_config\.json"
)
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab.*|.*\.(model|spm|tokenizer|tiktoken)")
_TOKENIZER_FILE = re.compile(
    rf"{_VOCABULARY.pattern}|merges\.txt|(tokenizer_config|special_tokens_map|added_tokens)\.json|chat_template.*"
)
_NOT_FOR_PROCESSORS = re.compile(rf"{ADAPTER_CONFIG}|trainer_state\.json|\w+_results\.json|.*\.index\.json")


def encoder_folder(checkpoint: Path) -> Path:
    """Return the folder with the transformer, which older versions of sentence-transformers kept apart."""
    modules = read_modules(checkpoint)
    return modules[0].folder if modules and modules[0].kind in TRANSFORMERS else checkpoint


def inherits_modules(base: Path, base_config: Config, config: Config) -> bool:
    """Return whether the base's pooling, prompts and limits apply to an adapter that has none."""
    saved_class = read_saved_class(base)
    if saved_class == "CrossEncoder":
        return task_config.has_the_bases_labels(config, base_config)
    heads = (task_config.NO_HEAD, "ForMaskedLM", "ForCausalLM")
    return saved_class is not None and task_config.head_of(config) in heads


def overlay(base: Path, own: Path, file_filter: FileFilter, *, inherits: bool) -> Files:
    """Return the small files of a fine-tune, with the weights of its Dense modules where they are on disk.

    A tokenizer or an image processor is taken whole from one side, since its files override each other.
    """
    from_base, from_own = _files(base, file_filter, inherits), _files(own, file_filter, True)
    if any(map(_VOCABULARY.fullmatch, from_own)):
        from_base = {name: file for name, file in from_base.items() if not _TOKENIZER_FILE.fullmatch(name)}
    if any(name in from_own for name in PREPROCESSOR_FILES):
        from_base = {name: file for name, file in from_base.items() if name not in PREPROCESSOR_FILES}
    return from_base | from_own


def links(files: Iterable[Path]) -> Files:
    return {file.name: file for file in files}


def _files(checkpoint: Path, file_filter: FileFilter, with_modules: bool) -> Files:
    """Return a checkpoint's small files, with those of its transformer at the top."""
    encoder = encoder_folder(checkpoint)
    files: Files = {
        entry.name: Path(entry)
        for folder in dict.fromkeys((checkpoint, encoder))
        for entry in list(os.scandir(folder))
        if is_configuration(entry.name, file_filter)
        and entry.is_file()
        and not _NOT_FOR_PROCESSORS.fullmatch(entry.name)
        and (with_modules or not _SENTENCE_TRANSFORMERS_FILE.fullmatch(entry.name))
    }
    if "modules.json" not in files:
        return files
    for module in read_modules(checkpoint):
        if module.folder not in (checkpoint, encoder):
            files |= {file.relative_to(checkpoint).as_posix(): file for file in files_in(module.folder)}
    if encoder != checkpoint:
        first, *others = read_json(checkpoint / "modules.json")
        files["modules.json"] = json.dumps([first | {"path": ""}, *others]).encode()
    return files
