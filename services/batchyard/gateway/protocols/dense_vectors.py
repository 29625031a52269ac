"""Builds the request for dense vectors, and writes each vector, for the routes of several APIs."""

import base64
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from batchyard.errors import InvalidInput, MalformedRequest, ModelError
from batchyard.gateway.http.pieces import Piece
from batchyard.gateway.models.resolver import ModelResolver
from batchyard.gateway.parsing.limits import request_from_values
from batchyard.gateway.protocols import json_slices
from batchyard.gateway.requests import Caller, InferenceRequest
from batchyard.messages import ServedModel
from batchyard.settings import Settings
from batchyard.tasks import catalog
from batchyard.tasks.text.input_types import PURPOSES

Modality = Literal["text", "image"]
VectorEncoding = Literal["float", "base64", "binary", "ubinary"]

_NOUNS = {"text": "text", "image": "images"}
_PROMPT_PARAMETERS = ("input_type", "prompt_name")


class EmbeddingJob(NamedTuple):
    """What a caller wants embedded, and how."""

    inputs: Sequence[tuple[Modality, str]]
    """Each text, or each image as a `data:` URL."""
    is_list: bool
    dimensions: int | None
    text_parameters: dict[str, object]
    """The parameters that choose the prompt and the truncation. They are left out if no input is a text."""

    def to_request(self, model: ServedModel, settings: Settings) -> InferenceRequest:
        modalities = sorted({modality for modality, _ in self.inputs})
        may_be_anything = model.is_custom and model.task is None
        for modality in modalities:
            if not (claims_to_embed(model, modality) or may_be_anything):
                raise InvalidInput(
                    f"the model {model.name!r} does not embed {_NOUNS[modality]} as one dense vector:"
                    f" its task is {model.task}, so use POST /models/{model.name}"
                )
        for at, (modality, sent) in enumerate(self.inputs):
            # A model that also embeds text would take any other string for a text.
            if modality == "image" and not sent.startswith("data:"):
                raise InvalidInput(f"inputs[{at}]: send an image as a data: URL. No other URL is fetched")
        given = self.text_parameters if "text" in modalities else {}
        parameters_for = partial(_parameters, given, self.dimensions)
        values = [sent for _, sent in self.inputs]
        request = request_from_values(values, self.is_list, parameters_for(model), settings)
        return replace(request, parameters_for=parameters_for)


def _parameters(given: dict[str, object], dimensions: int | None, model: ServedModel) -> dict[str, object]:
    """Return the model's parameters. A custom model gets no `dimensions`, so `write_vector` applies them."""
    given = replacing_default_prompt(given, model)
    if model.is_custom:
        return given
    if dimensions:
        return given | {"dimensions": dimensions, "normalize": True}
    return given if "normalize" in model.parameters else given | {"normalize": True}


def replacing_default_prompt(given: dict[str, object], model: ServedModel) -> dict[str, object]:
    """If the caller chose a prompt, unset the model's own choice, whichever parameter makes it."""
    if given.keys().isdisjoint(_PROMPT_PARAMETERS):
        return given
    return {name: None for name in _PROMPT_PARAMETERS if name in model.parameters} | given


async def choose_only_embedder(models: ModelResolver, modality: Modality, caller: Caller) -> str:
    """Return the name of the model for a body that names none."""
    return await models.choose_only(
        lambda model: modality in model.embeds, "embed", _NOUNS[modality], caller, 'add the field "model"'
    )


def prompt_parameters(input_type: str | None, prompt_name: str | None = None) -> dict[str, object]:
    """Return the parameter that chooses a prompt. Only the stages know which prompts a model has."""
    if input_type is None:
        return {} if prompt_name is None else {"prompt_name": prompt_name}
    if prompt_name is not None:
        raise MalformedRequest("'input_type' and 'prompt_name' both choose the prompt: send only one")
    if input_type not in PURPOSES:
        raise MalformedRequest(f"'input_type' must be one of: {', '.join(PURPOSES)}")
    return {"input_type": input_type}


def claims_to_embed(model: ServedModel, modality: Modality) -> bool:
    """Return whether the checkpoint, or the task that a custom model names, gives such inputs one vector."""
    if not model.is_custom:
        return modality in model.embeds
    task = catalog.find(model.task)
    return task is not None and modality in task.embeds


def write_vector(
    answer: bytes, encoding: VectorEncoding, dimensions: int | None, model: ServedModel
) -> Iterator[Piece]:
    """Yield one vector as JSON. A built-in task's floats are passed on unparsed."""
    is_vector = not model.is_custom and not answer.startswith(b"[{")  # CLIP may answer with labels.
    if is_vector and encoding == "float":
        yield memoryview(answer)
        return
    slices = (
        _shorten(answer, dimensions) if dimensions and model.is_custom else json_slices.read_floats(answer)
    )
    try:
        if encoding == "float":
            # Packing refuses a number that a 32-bit float cannot hold.
            yield from json_slices.write_list(each for each in slices if _pack(each))
        elif encoding == "base64":
            yield from _write_base64(map(_pack, slices))
        else:
            yield from json_slices.write_list(_sign_bytes(slices, -128 if encoding == "binary" else 0))
    except (msgspec.DecodeError, OverflowError):
        # A model that names no task never claimed to embed, so the mistake is the caller's.
        error_type = ModelError if model.task else InvalidInput
        raise error_type("on this route, the model must answer each text with a list of numbers") from None


def _sign_bytes(slices: Iterable[list[float]], offset: int) -> Iterator[list[int]]:
    """Yield a bit for each number, set if it is positive, in bytes that begin with their highest bit."""
    bits = ""
    for numbers in slices:
        bits += "".join(["1" if each > 0 else "0" for each in numbers])
        end = len(bits) - len(bits) % 8
        yield [int(bits[at : at + 8], 2) + offset for at in range(0, end, 8)]
        bits = bits[end:]
    if bits:
        yield [int(bits.ljust(8, "0"), 2) + offset]


def _pack(numbers: list[float]) -> bytes:
    return struct.pack(f"<{len(numbers)}f", *numbers)


def _write_base64(slices: Iterable[bytes]) -> Iterator[bytes]:
    yield b'"'
    rest = b""
    for each in slices:
        data = rest + each
        end = len(data) - len(data) % 3  # Anything but whole groups of three bytes would be padded.
        yield base64.b64encode(data[:end])
        rest = data[end:]
    yield base64.b64encode(rest) + b'"'


def _shorten(text: bytes, dimensions: int) -> Iterator[list[float]]:
    """Keep the first dimensions and normalize them, as a built-in task does for itself."""
    length = math.hypot(*(math.hypot(*numbers) for numbers in _first_dimensions(text, dimensions))) or 1
    for numbers in _first_dimensions(text, dimensions):
        yield [each / length for each in numbers]


def _first_dimensions(text: bytes, dimensions: int) -> Iterator[list[float]]:
    seen = 0
    for numbers in json_slices.read_floats(text):
        yield numbers[: max(dimensions - seen, 0)]
        seen += len(numbers)
    if dimensions > seen:
        raise InvalidInput(f"dimensions may be {seen} at most for this model")
