"""The Redis client through which gateways record and read the evidence about candidates."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from batchyard.broker.connection_group import ConnectionGroup
from batchyard.broker.raw_connections import AsyncRawConnections
from batchyard.messages import RolloutCounts, RolloutEvidence


class RolloutClient:
    """Adds to the evidence that the controller has opened, and reads it. `id` is always a candidate's.

    Any number of coroutines on one event loop may share it. Every method raises `BrokerUnavailable` when
    Redis cannot be reached. No command is retried, so nothing is counted twice.
    """

    def __init__(self, connections: ConnectionGroup) -> None:
        self._connections, self._redis = connections, connections.async_client()
        self._raw = AsyncRawConnections(connections, self._redis)
        self._gateway = secrets.token_hex(6)

    async def read(self, ids: Sequence[str]) -> dict[str, RolloutEvidence]:
        return decode_evidence(ids, await self._run("rollout_read", *ids)) if ids else {}

    async def add(self, id: str, counts: RolloutCounts) -> None:
        await self._run("rollout_count", id, *(each for pair in _count_fields(counts) for each in pair))

    async def lease_examples(self, id: str) -> bool:
        """Take or renew the right to run the examples, which lasts for 5 s. Return whether we have it."""
        return bool(await self._run("rollout_examples", id, self._gateway))

    async def record_examples(self, id: str, failure: str | None) -> None:
        """Record the examples' result, unless another gateway has taken over the lease."""
        await self._run("rollout_examples", id, self._gateway, failure or "")

    async def register_copy_sender(self, pool: str) -> int:
        """Record for 5 s that this gateway has shadow copies for a pool. Return how many gateways do."""
        return int(await self._run("rollout_senders", pool, self._gateway))

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, script: str, *arguments: object) -> Any:
        with self._connections.guard():
            return await self._raw.run_script(script, *arguments)


def decode_evidence(ids: Sequence[str], result: Any) -> dict[str, RolloutEvidence]:
    """Decode what `rollout_read.lua` returns. A candidate whose evidence is not open is left out."""
    now, hashes = result
    return {
        id: _evidence({name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}, now)
        for id, flat in zip(ids, hashes, strict=True)
        if flat
    }


def _count_fields(counts: RolloutCounts) -> Iterator[tuple[str, int]]:
    for name, value in msgspec.structs.asdict(counts).items():
        if isinstance(value, dict):
            yield from ((f"n:{name}:{key}", amount) for key, amount in value.items())
        elif value:
            yield f"n:{name}", value


def _evidence(fields: dict[str, bytes], now: int) -> RolloutEvidence:
    counts: dict[str, Any] = {}
    for field, value in fields.items():
        match field.split(":", 2):
            case ["n", name]:
                counts[name] = int(value)
            case ["n", name, key]:
                counts.setdefault(name, {})[key] = int(value)
    return RolloutEvidence(
        msgspec.convert(counts, RolloutCounts, str_keys=True),
        has_run_examples="examples" in fields,
        example_failure=fields.get("examples", b"").decode() or None,
        idle_seconds=(now - int(fields["changed"])) / 1000,
    )
