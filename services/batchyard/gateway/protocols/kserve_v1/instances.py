"""Reads the body of `:predict`, and turns its instances into a model's inputs."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Raw

from batchyard.errors import MalformedRequest
from batchyard.gateway.parsing import bodies, json_text
from batchyard.gateway.parsing.limits import body_too_large, build_request, too_many_inputs
from batchyard.gateway.protocols.oip import tensors
from batchyard.gateway.protocols.oip.rows import is_tabular
from batchyard.gateway.requests import InferenceRequest, ItemInput
from batchyard.messages import ServedModel, Signature
from batchyard.settings import Settings

_USAGE = 'send {"instances": [...]}, with one entry for each input'


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True):
    instances: list[Raw] | None = None
    inputs: list[Raw] | dict[str, Raw] | None = None
    """A list means the same as `instances`. An object has a list of values for each name."""
    parameters: dict[str, Any] | None = None
    signature_name: Literal["", "serving_default"] | None = None

    @property
    def given(self) -> list[Raw] | dict[str, Raw]:
        return self.instances or self.inputs or []


_requests = msgspec.json.Decoder(PredictRequest)
_values = msgspec.json.Decoder[Any]()
_columns = msgspec.json.Decoder(list[Raw])


def read(body: bytes, content_type: str, settings: Settings) -> PredictRequest:
    request = bodies.parse_json(body, content_type, _requests, _USAGE, settings)
    if (request.instances is None) == (request.inputs is None):
        raise MalformedRequest(f"the body must have either 'instances' or 'inputs': {_USAGE}")
    return request


def as_items(request: PredictRequest, model: ServedModel, settings: Settings) -> InferenceRequest:
    """Make one input of each instance, or of each row of a table."""
    inputs, nbytes = list[ItemInput](), 0
    for each in _items(request, model):
        # Every row repeats the names of its columns, so the limits are checked as the rows are made.
        if len(inputs) == settings.max_items:
            raise too_many_inputs(settings)
        if (nbytes := nbytes + len(each)) > settings.max_body_bytes:
            raise body_too_large(settings.max_body_bytes, " as rows")
        inputs.append(each)
    return build_request(inputs, True, msgspec.json.encode(request.parameters), settings)


def as_tensors(request: PredictRequest, signature: Signature, settings: Settings) -> tensors.TensorRequest:
    """Stack the instances into tensors that have the datatypes of the model's inputs."""
    datatypes = {each.name: each.datatype for each in signature.inputs}
    if isinstance(request.given, dict):
        named = {name: _parse(each) for name, each in request.given.items()}
    else:
        named = _stack(list(map(_parse, request.given)), list(datatypes))
    if named.keys() != datatypes.keys():
        raise _wrong_names(list(datatypes))
    inputs = []
    for name, value in named.items():
        shape, flat = tensors.flatten(name, value)
        inputs.append(tensors.RequestInput(name, shape, datatypes[name], flat))
    unbuilt = tensors.InferRequest(inputs, parameters=request.parameters)
    return tensors.build(unbuilt, [None] * len(inputs), settings)


def _items(request: PredictRequest, model: ServedModel) -> Iterator[ItemInput]:
    given = request.given
    instances: Iterator[Raw]
    if isinstance(given, dict):
        columns = {
            name: json_text.decode(_columns, bytes(each), f"the input {name[:80]!r}", _USAGE)
            for name, each in given.items()
        }
        instances = map(_encode, _rows(columns))
    elif is_tabular(model):
        instances = itertools.chain.from_iterable(map(_table_rows, given))
    else:
        instances = iter(given)
    return instances if is_tabular(model) else (_unwrap(each, model) for each in instances)


def _table_rows(instance: Raw) -> Iterator[Raw]:
    """Yield the rows of an instance. KServe's runtimes read one as a DataFrame, so it may hold several."""
    value = _parse(instance) if b"{" in bytes(instance) else None
    cells = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    kinds = set(map(type, cells))
    if isinstance(value, list) and kinds == {dict}:
        yield from map(_encode, value)
    elif isinstance(value, dict) and kinds == {list}:
        yield from map(_encode, _rows(value))
    elif isinstance(value, dict) and kinds == {dict}:
        index = cells[0].keys()
        if any(column.keys() != index for column in cells):
            raise MalformedRequest("the columns of an instance must all have the same index")
        yield from (_encode({name: column[key] for name, column in value.items()}) for key in index)
    else:
        yield instance


def _rows(columns: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    if len(lengths := set(map(len, columns.values()))) > 1:
        sizes = " and ".join(map(str, sorted(lengths)[:3]))
        raise MalformedRequest(f"each column needs one value for each row, but they have {sizes} values")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _unwrap(instance: Raw, model: ServedModel) -> ItemInput:
    """Return the file in `{"b64": …}`, or else the instance.

    TensorFlow Serving's callers put the file under an input's name, and TorchServe's put any input under
    `data`. Such a name is dropped, unless a custom processor is there to read it.
    """
    if memoryview(instance)[0] != ord("{") or len(value := _parse(instance)) != 1:
        return instance
    ((name, inner),) = value.items()
    if name == "b64":
        return _decode_file(inner)
    if model.is_custom and not model.is_raw:
        return instance
    if isinstance(inner, dict) and inner.keys() == {"b64"}:
        return _decode_file(inner["b64"])
    return _encode(inner) if name == "data" and not model.is_raw else instance


def _decode_file(text: Any) -> bytes:
    try:
        return tensors.decode_base64(text.encode())
    except (AttributeError, ValueError):
        raise MalformedRequest("an instance has a 'b64' that is not a string of base64") from None


def _stack(instances: list[Any], names: list[str]) -> dict[str, list[Any]]:
    """Return each input's values. The only input of a model needs no name."""
    if len(names) == 1 and not any(isinstance(each, dict) for each in instances):
        return {names[0]: instances}
    if not all(isinstance(each, dict) and each.keys() == set(names) for each in instances):
        raise _wrong_names(names)
    return {name: [each[name] for each in instances] for name in names}


def _wrong_names(names: list[str]) -> MalformedRequest:
    return MalformedRequest(f"the model takes the inputs {str(names)[:200]}: name each of them, and no other")


def _parse(instance: Raw) -> Any:
    return json_text.decode(_values, bytes(instance), "an instance", _USAGE)


def _encode(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))
