"""Controls whether transformers may run the Python code that comes with a checkpoint."""

import pickle
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from batchyard.engines.libraries import using_transformers
from batchyard.errors import LoadError
from batchyard.tasks.checkpoints.config import as_load_error, read_config
from batchyard.tasks.checkpoints.known_keys import known
from batchyard.tasks.checkpoints.timm_import import enable_timm_in_transformers

FILES_THAT_NAME_CODE = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
_OFTEN_FORKED = re.compile(
    r"bert|roberta|xlm-roberta|distilbert|deberta(-v2)?|electra|mpnet|modernbert|esm|t5|bart|gpt2|llama|mistral"
    r"|mixtral|qwen[23]|gemma[23]?(_text)?|clip|siglip2?|vit|dinov2|resnet|whisper|wav2vec2|hubert"
)
"""Matches model types whose checkpoints never needed code. Code that comes with one is a changed copy."""


@contextmanager
def pretrained_options(part: str, folder: Path, trusted: bool) -> Iterator[dict[str, Any]]:
    """Wrap a call of `from_pretrained`: yield its options, and turn its errors into LoadError."""
    if trusted:
        refuse_external_code(folder)
    with using_transformers(), as_load_error(part):
        enable_timm_in_transformers()
        if trusted:
            _copy_code_to_a_private_folder()
        try:
            yield {"trust_remote_code": trusted, "local_files_only": True}
        except pickle.UnpicklingError:  # torch's own message would advise turning the safety check off.
            raise LoadError(
                "the checkpoint's pickled weights are damaged, or hold more than tensors and could run code:"
                " save them as safetensors"
            ) from None
        except ValueError as error:
            if trusted or "trust_remote_code" not in str(error):
                raise
            raise untrusted_code_error(part) from None


def untrusted_code_error(part: str) -> LoadError:
    return LoadError(
        f"the checkpoint needs its own code for its {part}: read it, and set spec.trustRemoteCode"
    )


def own_classes(folder: Path) -> dict[str, str]:
    """Return, for each file whose `auto_map` names classes of the checkpoint's own, the last of them."""
    found = {}
    for name in FILES_THAT_NAME_CODE:
        config = read_config(folder / name, required=False)
        sections = [config, *(each for each in config.values() if isinstance(each, dict))]
        if references := _strings([each.get("auto_map") for each in sections]):
            found[name] = references[-1][:200]
    return found


def refuse_untrusted_code(folder: Path) -> None:
    """Raise LoadError if the checkpoint has code that transformers would replace with a class of its own.

    transformers does that without a warning whenever it knows the model type, and the answers then differ.
    """
    classes = own_classes(folder)
    if classes and not _is_now_in_transformers(read_config(folder / "config.json", required=False)):
        file, reference = next(iter(classes.items()))
        raise untrusted_code_error(f"{file}, whose auto_map names {reference}")


def _is_now_in_transformers(config: Mapping[str, Any]) -> bool:
    """Return whether the code only defines a family that transformers has since added, such as Phi-3.

    Such code had to bring a configuration class, and it names every class after the model type. The names of
    its models alone prove nothing: a bidirectional copy of Qwen2 is still called `Qwen2Model`.
    """
    model_type, auto_map = str(config.get("model_type")), config.get("auto_map") or {}
    is_candidate = model_type in known("model_types") and not _OFTEN_FORKED.fullmatch(model_type)
    if not is_candidate or "AutoConfig" not in auto_map:
        return False
    family = re.sub("[-_]", "", model_type)
    heads = "|".join(re.escape(name.removeprefix("AutoModel")) for name in auto_map)
    stock = rf"{family}(Config|Model|PreTrainedModel|ForPreTraining|ForConditionalGeneration|{heads})"
    models = _strings(
        [each for name, each in auto_map.items() if name.startswith(("AutoConfig", "AutoModel"))]
    )
    return all(re.fullmatch(stock, each.rpartition(".")[2].replace("_", ""), re.I) for each in models)


def refuse_external_code(folder: Path) -> None:
    """Raise LoadError if the checkpoint takes code from another repository.

    That repository is neither declared nor fixed to a commit, so its code could change within one revision.
    """
    for name in FILES_THAT_NAME_CODE:
        for reference in _strings(read_config(folder / name, required=False).get("auto_map")):
            if "--" in reference:
                raise LoadError(
                    f"the checkpoint's {name} takes code from {reference.partition('--')[0][:200]}, and only"
                    " the source is downloaded: copy that code into the source, and name it in auto_map"
                )


def _strings(value: object) -> list[str]:
    """Return every string in a JSON value, at any depth."""
    if isinstance(value, dict):
        return _strings(list(value.values()))
    if isinstance(value, list):
        return [text for each in value for text in _strings(each)]
    return [value] if isinstance(value, str) else []


@cache
def _copy_code_to_a_private_folder() -> object:
    """Give transformers a folder of this process's own for a checkpoint's code.

    transformers copies the code before it imports it. Its default folder is under HF_HOME, which may be
    read-only, or shared with a process that is halfway through the same copy.
    """
    from transformers import dynamic_module_utils

    folder = tempfile.TemporaryDirectory(prefix="batchyard-code-")
    dynamic_module_utils.HF_MODULES_CACHE = folder.name
    return folder  # The cache keeps the folder alive until the process ends.
