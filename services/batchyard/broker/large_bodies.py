"""Carries large bodies through Redis with plain commands, about 1 MiB at a time.

A script copies and hashes every string that it touches, and blocks Redis meanwhile. So the gateway first
writes such a body to its item's hash, and `submit.lua` then only queues the item. An input of over
`LARGE_BODY_BYTES` is *stored*: it is taken out of its body, and written in pieces to further fields of that
hash. The pieces expire, and are deleted, with the item.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from batchyard.broker import connection, encoding
from batchyard.broker.connection_group import ConnectionGroup
from batchyard.broker.raw_connections import AsyncRawConnections, RawConnections
from batchyard.broker.stored_answers import PIECE_BYTES
from batchyard.errors import BrokerFull
from batchyard.messages import Payload, StoredInput

LARGE_BODY_BYTES = 2**21
"""A request whose bodies have more than this is large, and an input that has more is stored in pieces."""
MAX_SCRIPT_BODY_BYTES = 2**16
"""A larger body costs a script more than a round trip of its own. `items.lua` has it too."""


def select_large(items: Mapping[str, Payload]) -> Mapping[str, Payload]:
    """Return the items whose bodies no script should get: the large ones, or all of a large request's."""
    sizes = [_carried_bytes(each) for each in items.values()]
    if sum(sizes) > LARGE_BODY_BYTES:
        return items
    return {id: items[id] for id, size in zip(items, sizes, strict=True) if size > MAX_SCRIPT_BODY_BYTES}


def _carried_bytes(payload: Payload) -> int:
    if block := payload.block:
        return len(block.parameters) + sum(map(len, block.inputs))
    return len(payload.parameters) + len(payload.media or payload.json or b"")


def _hash_fields(payload: Payload, *, may_store: bool) -> Iterator[tuple[str, Any]]:
    """Yield the fields of an item's hash. The body is first, so a hash that was lost midway has none."""
    data = memoryview(payload.media or payload.json or b"")
    if not may_store or len(data) <= LARGE_BODY_BYTES:
        yield "body", encoding.encode(payload)
        return
    starts = range(0, len(data), PIECE_BYTES)
    stored = StoredInput(payload.parameters, len(starts), is_json=payload.json is not None)
    yield "body", encoding.encode(replace(payload, parameters=b"", json=None, media=None, stored=stored))
    for number, start in enumerate(starts, 1):
        yield f"piece:{number}", data[start : start + PIECE_BYTES]
    yield "pieces", b"%d" % len(starts)


class BodyWriter:
    """Writes the large bodies of one gateway. They expire unless their items are then queued."""

    def __init__(self, group: ConnectionGroup, raw: AsyncRawConnections) -> None:
        self._group, self._raw = group, raw

    async def write(self, items: Mapping[str, Payload], *, may_store: bool) -> bool:
        """Write the items' bodies. Return False, and leave none of them, if Redis has no room."""
        try:
            with self._group.guard():
                await self._write(items, may_store)
        except BrokerFull:
            await self.discard(items)
            return False
        return True

    async def discard(self, items: Collection[str]) -> None:
        if items:
            with self._group.guard():
                await self._raw.execute("UNLINK", *(connection.ITEM.format(id=item) for item in items))

    async def _write(self, items: Mapping[str, Payload], may_store: bool) -> None:
        commands, unsent_bytes = list[tuple[Any, ...]](), 0
        for item, payload in items.items():
            key = connection.ITEM.format(id=item)
            for field, value in _hash_fields(payload, may_store=may_store):
                commands += [("HSET", key, field, value), ("EXPIRE", key, connection.TIMEOUT_SECONDS)]
                if (unsent_bytes := unsent_bytes + len(value)) >= PIECE_BYTES:
                    await self._raw.execute_all(commands)
                    commands, unsent_bytes = [], 0
        if commands:
            await self._raw.execute_all(commands)


class BodyReader:
    """Reads what was too large to come with a claim, for one stage process. Any thread may call it.

    A method returns None if the process no longer holds the item. The item may have been cancelled, or after
    a failover its key may hold what an earlier stage got.
    """

    def __init__(self, group: ConnectionGroup, raw: RawConnections, process: str) -> None:
        self._group, self._raw, self._process = group, raw, process.encode()

    def read_body(self, item: str) -> bytes | None:
        return self._read_field(item, "body")

    def read_input(self, item: str, stored: StoredInput) -> bytes | None:
        pieces = []
        for number in range(1, stored.pieces + 1):
            if (piece := self._read_field(item, f"piece:{number}")) is None:
                return None
            pieces.append(piece)
        return b"".join(pieces)

    def _read_field(self, item: str, field: str) -> bytes | None:
        with self._group.guard():
            holder, value = self._raw.execute("HMGET", connection.ITEM.format(id=item), "holder", field)
        return value if holder == self._process else None
