"""The Redis client of the operator and of `batchyard serve`."""

import hashlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import msgspec

from batchyard.broker import connection, encoding
from batchyard.broker.breaker_client import RECORDS
from batchyard.broker.connection import script_source
from batchyard.broker.connection_group import ConnectionGroup
from batchyard.broker.rollout_client import decode_evidence
from batchyard.messages import PoolSnapshot, RolloutEvidence, ServedModel, Stage

ConfigMapFiles = Mapping[str, bytes]

READ_SECONDS = 3
"""The timeout of a read. It is short because the caller's loop has other work, and will read again."""


class ControlClient:
    """Publishes the registry, and reads the state of pools and the evidence about candidates.

    Only one thread may call it. Every method raises `BrokerUnavailable`, with the cause, when Redis cannot be
    reached or is not a server that Batchyard can use.
    """

    def __init__(self, url: str, password: str | None = None) -> None:
        self._connections = ConnectionGroup(url, password)
        self._redis = self._connections.client(READ_SECONDS)
        # A registry with many ConfigMaps may take long to send.
        self._publish = self._connections.client().register_script(script_source("publish"))
        self._pool_snapshot = self._redis.register_script(script_source("pool_snapshot"))
        self._crash_records = self._redis.register_script(script_source("crash_records"))
        self._open_evidence = self._redis.register_script(script_source("rollout_open"))
        self._read_evidence = self._redis.register_script(script_source("rollout_read"))
        self._candidates: list[str] = []
        """The ids of the candidates that were last published."""
        self._models: list[ServedModel] | None = None
        self._body = self._version = self._published = b""
        self._files: dict[str, ConfigMapFiles] = {}

    def publish(
        self,
        models: Sequence[ServedModel],
        files: Mapping[str, ConfigMapFiles] | None = None,
        *,
        yield_to_others: bool = False,
    ) -> None:
        """Replace the whole registry. Nothing is written if Redis already has the same one.

        `files` holds the files of ConfigMaps, by resolved source. The client remembers them for as long as a
        revision names their source, so that it can write them again after Redis has restarted.

        With `yield_to_others`, a registry stays unless it is the one that this client last published.
        """
        self._files |= files or {}
        self._encode_if_changed(models)
        with self._connections.renewing_guard():
            stored = self._redis.hget(connection.REGISTRY, "version")
        if yield_to_others and stored not in (None, self._published):
            return
        if self._published != self._version:
            candidates = [model.candidate.id for model in models if model.candidate]
            with self._connections.guard():
                self._open_evidence(args=candidates)
            self._candidates = candidates
        if stored == self._version:
            self._published = self._version
            return
        revisions = [revision for model in models for revision in model.revisions]
        sources = {source for each in revisions for source in each.config_maps}
        self._files = {source: each for source, each in self._files.items() if source in sources}
        values = {connection.REVISION.format(id=each.id): msgspec.json.encode(each) for each in revisions}
        for source in sources:
            values[connection.FILES.format(source=source)] = (
                encoding.encode(dict(self._files[source])) if source in self._files else b""
            )
        pools = " ".join({each.pool for each in revisions})
        registry = encoding.StoredRegistry(self._version, self._body, pools, values)
        with self._connections.guard():
            self._publish(args=registry.script_arguments())
            self._clear_breakers(keep={each.id for each in revisions})
        self._published = self._version

    def serving_names(self) -> dict[str, str | None]:
        """Return the name of each model's serving revision in the registry that Redis has now, if any."""
        with self._connections.renewing_guard():
            fields: Any = self._redis.hmget(connection.REGISTRY, ["version", "models"])
        registry = encoding.decode_registry(fields)
        return {model.name: model.revision_name for model in registry.models} if registry else {}

    def pool_snapshot(self, pool: str) -> PoolSnapshot:
        with self._connections.renewing_guard():
            return encoding.decode_pool_snapshot(self._pool_snapshot(args=[pool, *Stage]))

    def evidence(self) -> dict[str, RolloutEvidence]:
        """Return the evidence about the published candidates, by id. Without any, Redis is not asked."""
        if not (ids := self._candidates):
            return {}
        with self._connections.renewing_guard():
            found = decode_evidence(ids, self._read_evidence(args=ids))
            if len(found) < len(ids):  # Redis has restarted, and a gateway has put the registry back.
                self._open_evidence(args=ids)
        return found

    def _clear_breakers(self, keep: Set[str]) -> None:
        """Delete the other revisions' crash records. A model that is declared again gets the same id."""
        recorded: Any = self._redis.hkeys(RECORDS)
        if stale := [id for id in recorded if id.decode() not in keep]:
            self._crash_records(args=[each for id in stale for each in (id, "*", "", 0)])

    def _encode_if_changed(self, models: Sequence[ServedModel]) -> None:
        """Encode the models, unless they are the very objects of the last call. Entries are immutable."""
        if self._models is None or list(map(id, self._models)) != list(map(id, models)):
            self._models = list(models)
            by_name = sorted(models, key=lambda each: each.name)
            self._body = msgspec.json.encode(by_name, order="deterministic")
            self._version = hashlib.sha256(self._body).hexdigest()[:16].encode()
