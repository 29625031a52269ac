"""The base class of the processors whose texts go to sentence-transformers untokenised."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Item, Request
from batchyard.engines.interface import Tensors
from batchyard.errors import InvalidInput
from batchyard.tasks.base.batching import READY_ANSWER
from batchyard.tasks.base.parameters import check_names, read_choice, read_flag
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints import sentence_refusals
from batchyard.tasks.checkpoints.parts import require_files
from batchyard.tasks.checkpoints.sentence_modules import LibraryClass, read_settings
from batchyard.tasks.checkpoints.sentence_support import PROCESSOR_FILES
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text import inspection
from batchyard.tasks.text.modes import INSPECTIONS, MODE, TextMode
from batchyard.tasks.text.prompts import read_prompt
from batchyard.tasks.text.tokenizer import (
    MAX_CHARACTERS,
    TRUNCATION_PARAMETERS,
    record_tokens,
    replace_surrogates,
)

IS_LONG = "is_long"
"""The name of a tensor that marks an item which may take seconds to tokenise."""
INSPECTED = "inspected"
"""The name of the tensor that holds an input as JSON, in the modes that run no network."""
_LONG_BYTES = 32_768


class SentenceLibraryProcessor(BuiltinProcessor):
    """Sends texts as UTF-8, and reports the token count and the truncation that the model returns."""

    takes_prompts: ClassVar[bool] = True
    library_class: ClassVar[LibraryClass]
    parameters: ClassVar[tuple[str, ...]] = ()
    """The parameters that the task has, apart from `prompt_name` and those for truncation."""
    modes: ClassVar[tuple[TextMode, ...]] = INSPECTIONS

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._declared: Mapping[str, str] = context.options.get("prompts") or {}
        self.settings = read_settings(context.path, self.library_class, self._declared)
        folders = sentence_refusals.transformer_folders(context.path)
        if not trusted:  # A module of the checkpoint's own may need no tokenizer.
            for folder in folders:
                require_files("tokenizer", folder)
        self._knows_images = any((each / name).exists() for each in folders for name in PROCESSOR_FILES)

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        sentence_refusals.check(path, cls.library_class, trusted)
        for folder in sentence_refusals.transformer_folders(path):
            super().objection(folder, trusted)  # Only its refusals matter, since the library reads the rest.
        return f"only the library runs a {cls.library_class}"

    def warm(self) -> None:
        pass

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        if inspection.is_asked_for(parameters := request.parameters):
            sent = _as_array(msgspec.json.encode(request.inputs))
            return {INSPECTED: sent} | _mark_if_long(sent) | self._chosen_prompt(parameters)
        return self.pack(request, self.read_texts(request))

    def read_texts(self, request: Request) -> list[str]:
        return [read_text(request.inputs)]

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        if READY_ANSWER in outputs:
            return inspection.read_answer(outputs)
        record_tokens(request, int(outputs["tokens"].sum()), bool(outputs["truncated"].any()))
        return self.answer(outputs, request.parameters)

    def answer(self, outputs: Mapping[str, NDArray[Any]], parameters: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def check(self, parameters: Mapping[str, Any]) -> None:
        """Raise InvalidInput if a parameter is unknown, or has a bad value."""
        read_choice(parameters, MODE, self.modes)
        check_names(
            [name for name in parameters if name != MODE],
            (*self.parameters, *TRUNCATION_PARAMETERS, "prompt_name"),
        )
        read_flag(parameters, "truncate")
        read_choice(parameters, "truncation_direction", ("left", "right", "Left", "Right"))
        read_choice(parameters, "prompt_name", self.settings.prompts)

    def pack(self, request: Request, texts: Sequence[str]) -> Tensors:
        """Check the request's parameters, and return the tensors that `unpack` reads."""
        self.check(request.parameters)
        if self._knows_images and any(text.startswith("data:image/") for text in texts):
            raise InvalidInput("this checkpoint does this task for text only, and the input is an image")
        encoded = [replace_surrogates(_both_ends(text)).encode() for text in texts]
        tensors = {"texts": _as_array(b"".join(encoded)), "sizes": np.array(list(map(len, encoded)))}
        return tensors | _mark_if_long(tensors["texts"]) | self._chosen_prompt(request.parameters)

    def _chosen_prompt(self, parameters: Mapping[str, Any]) -> Tensors:
        """Return the prompt, unless it is one of the checkpoint's own, which the model finds by its name."""
        prompt = read_prompt(parameters, self.settings)
        name = parameters.get("prompt_name") or self.settings.default_prompt
        is_needed = name in self._declared or parameters.get("input_type")
        return {"prompt": _as_array(prompt.encode())} if is_needed else {}


def unpack(item: Item) -> list[str]:
    return [part.tobytes().decode() for part in np.split(item["texts"], np.cumsum(item["sizes"])[:-1])]


def _as_array(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)


def _mark_if_long(data: NDArray[Any]) -> Tensors:
    return {IS_LONG: np.array(True)} if data.size > _LONG_BYTES else {}


def _both_ends(text: str) -> str:
    """Drop the middle of a huge text. The model reads at most `MAX_CHARACTERS` from one of its ends."""
    return text if len(text) <= 2 * MAX_CHARACTERS else text[:MAX_CHARACTERS] + text[-MAX_CHARACTERS:]
