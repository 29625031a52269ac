"""Writes the response of `:predict`.

It has `predictions`, with an entry for each instance. A request in TensorFlow Serving's columnar format gets
`outputs` instead, with a list for each output. In both forms, a model's only output tensor loses its name.
"""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Raw

from batchyard.errors import InvalidInput
from batchyard.gateway.http.pieces import Piece
from batchyard.gateway.protocols.kserve_v1.instances import PredictRequest
from batchyard.gateway.protocols.oip.outputs import OutputTensor, as_lists
from batchyard.gateway.protocols.oip.rows import takes_tensors
from batchyard.gateway.requests import InferenceResult
from batchyard.settings import Settings

_named = msgspec.json.Decoder(dict[str, Raw])


def write_items(request: PredictRequest, result: InferenceResult) -> Iterator[Piece]:
    """Yield the response for a request whose instances ran as items."""
    has_tensors = takes_tensors(result.model)
    is_columnar = isinstance(request.inputs, dict) or (has_tensors and request.inputs is not None)
    is_streamed = any(reply.chunks is not None for reply in result.replies)
    rows = [_named.decode(reply.answer) for reply in result.replies if has_tensors and not is_streamed]
    names = list(dict.fromkeys(name for row in rows for name in row))
    are_alike = all(len(row) == len(names) for row in rows)
    yield b'{"outputs":' if is_columnar else b'{"predictions":'
    if len(names) == 1 and are_alike:
        yield from _write_list(row[names[0]] for row in rows)
    elif not (is_columnar and names):
        yield from _write_list(reply.answer for reply in result.replies)
    elif are_alike:
        for at, name in enumerate(names):
            yield b"%b%b:" % (b"," if at else b"{", msgspec.json.encode(name))
            yield from _write_list(row[name] for row in rows)
        yield b"}"
    else:
        raise InvalidInput("the items have different outputs, which make no columns: send 'instances'")
    yield b"}"


def write_tensors(
    request: PredictRequest, tensors: Sequence[OutputTensor], settings: Settings
) -> Iterator[Piece]:
    """Yield the response for a request whose instances ran as whole tensors."""
    columns = dict(zip((each.name for each in tensors), as_lists(tensors, settings), strict=True))
    only = columns[tensors[0].name] if len(tensors) == 1 else None
    if request.instances is None:
        yield msgspec.json.encode({"outputs": columns if only is None else only})
        return
    if wrong := [each.name for each in tensors if each.shape[:1] != (len(request.instances),)]:
        raise InvalidInput(f"the output {wrong[0]!r} does not have a row for each instance: send 'inputs'")
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    yield msgspec.json.encode({"predictions": list(rows) if only is None else only})


def _write_list(values: Iterable[bytes | Raw]) -> Iterator[Piece]:
    yield b"["
    for at, value in enumerate(values):
        yield b"," if at else b""
        yield memoryview(value)
    yield b"]"
