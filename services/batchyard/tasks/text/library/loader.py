"""Loads a checkpoint with sentence-transformers, from its own folder alone."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from batchyard.engines.selection import EngineConfig
from batchyard.errors import LoadError
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG, read_config
from batchyard.tasks.checkpoints.remote_code import pretrained_options
from batchyard.tasks.checkpoints.sentence_architectures import UNSTATED_LIMIT, position_table_size
from batchyard.tasks.checkpoints.sentence_modules import LibraryClass
from batchyard.tasks.checkpoints.sentence_refusals import transformer_folders
from batchyard.tasks.checkpoints.vocabularies import share_vocabulary

log = logging.getLogger(__name__)

_NO_LIMIT = 10**9


def load(library_class: LibraryClass, engine_config: EngineConfig, dtype: Any) -> Any:
    """Return the library's model. Raises LoadError if it would answer with any random weight."""
    import sentence_transformers
    import transformers

    path, trusted = engine_config.recipe.path, engine_config.recipe.trusted
    transformers.logging.set_verbosity_error()  # Its report of unused heads reads like a failure.
    transformers.logging.disable_progress_bar()
    with _with_local_bases(path) as root, pretrained_options("model", path, trusted) as options:
        network = getattr(sentence_transformers, library_class)(
            str(root),
            device=engine_config.device,
            model_kwargs={"dtype": dtype, "weights_only": True},
            **options,
        )
        _prepare(network, dtype)
    if library_class == "CrossEncoder" and not (path / "modules.json").exists():
        _skip_template_for_chat(network[0])
    return network.eval()


@contextmanager
def _with_local_bases(path: Path) -> Iterator[Path]:
    """Yield the checkpoint, or a tree of links to it in which each adapter names its own folder as its base.

    The library reads the base's configuration from wherever the adapter says, which is usually a model hub.
    """
    adapted = [
        each.relative_to(path) for each in transformer_folders(path) if (each / ADAPTER_CONFIG).exists()
    ]
    with ExitStack() as stack:
        root = path
        if adapted:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="batchyard-adapter-")))
            shutil.copytree(path.absolute(), root, copy_function=os.symlink, dirs_exist_ok=True)
        for folder in (root / each for each in adapted):
            config = read_config(folder / ADAPTER_CONFIG) | {"base_model_name_or_path": str(folder)}
            folder.chmod(0o700)
            (folder / ADAPTER_CONFIG).unlink()
            (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
        yield root


def _prepare(network: Any, dtype: Any) -> None:
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore
    from sentence_transformers.sentence_transformer.modules import InputModule
    from transformers import PreTrainedModel

    from batchyard.tasks.networks import older_code
    from batchyard.tasks.networks.pretrained import load_dora_magnitudes

    for module in network.modules():
        if isinstance(module, InputModule):
            share_vocabulary(getattr(module, "tokenizer", None))
        if isinstance(module, Transformer):
            load_dora_magnitudes(module.model, Path(module.model.name_or_path))
            _refuse_missing_weights(module)
            older_code.repair(module.model)
            _read_strings_as_text(module, module is network[0])
            _limit_length(module)
        elif isinstance(module, LogitScore):
            _refuse_unknown_answers(module, network.tokenizer)
    for module in network.modules():
        # A static embedding keeps the precision of its file, and the modules after it are cast to that.
        is_stock = isinstance(module, InputModule) or module is network
        if is_stock and not any(isinstance(each, PreTrainedModel) for each in module.modules()):
            module.to(dtype)


def _refuse_missing_weights(module: Any) -> None:
    """The library drops transformers' report of missing weights, but each weight that was read is marked."""
    from batchyard.tasks.networks.pretrained import refuse_missing

    marks = {
        name: getattr(weight, "_is_hf_initialized", False)
        for name, weight in module.model.named_parameters()
        if ".original_module." not in name  # An adapter has replaced such a weight.
    }
    if not any(marks.values()) and not type(module.model).__module__.startswith("transformers."):
        return  # The checkpoint's own code has read the weights in its own way.
    missing = [name for name, is_marked in marks.items() if not is_marked]
    refuse_missing(missing, () if "pooler_output" in str(module.modality_config) else ("pooler.",))


def _read_strings_as_text(module: Any, is_first: bool) -> None:
    """A model that also takes images would fetch a text that looks like a URL, or open it as a file.

    A first module with no chat template may still be given pixels. A Router would send it such a text.
    """
    modalities, textual = module.modality_config, ("text", "message")
    module.input_formatter.supported_modalities = [name for name in modalities if name in textual]
    kept = (*textual, "image") if is_first and "message" not in modalities else textual
    module.modality_config = {name: each for name, each in modalities.items() if name in kept}


def _skip_template_for_chat(module: Any) -> None:
    """Give a classifier its pairs as transformers does, if its chat template would drop them.

    A classifier that was made from a chat model often keeps that model's template, and never used it.
    """
    has_template = module.transformer_task == "sequence-classification" and "message" in module.modalities
    if has_template and (failure := module.input_formatter.pair_roles_failure()):
        log.warning("the chat template of %s is not used: %s", module.config.name_or_path, failure)
        del module.modality_config["message"]
        module.input_formatter.supported_modalities.remove("message")


def _limit_length(module: Any) -> None:
    """Truncate where the library would run past the table of positions, or would never truncate."""
    if (tokenizer := module.tokenizer) is None:
        return
    positions = position_table_size(module.config.get_text_config().to_dict())
    if tokenizer.model_max_length >= _NO_LIMIT:
        tokenizer.model_max_length = positions or UNSTATED_LIMIT
    if positions:
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        module.query_length = module.query_length and min(module.query_length, positions)
        module.document_length = module.document_length and min(module.document_length, positions)
    if tokenizer.pad_token is None:  # The library demands one, even for a single text.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)


def _refuse_unknown_answers(module: Any, tokenizer: Any) -> None:
    answers = (module.true_token_id, module.false_token_id)
    if answers[0] == answers[1] or (tokenizer.unk_token_id is not None and tokenizer.unk_token_id in answers):
        raise LoadError("the tokenizer has no tokens for `yes` and `no`, by which a language model reranks")
