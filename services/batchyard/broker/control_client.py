"""What the operator and the supervisor ask of Redis."""

import hashlib
from collections.abc import Mapping, Sequence

import msgspec
import redis

from batchyard.broker import connection
from batchyard.messages import PoolSnapshot, ServedModel, Stage

Files = Mapping[str, bytes]


class ControlClient:
    """Every method raises BrokerUnavailable when Redis cannot be reached."""

    def __init__(self, url: str, password: str | None = None) -> None:
        self._redis = connection.connect(redis.Redis, url, password)
        self._publish = self._redis.register_script(connection.script("publish"))
        self._survey = self._redis.register_script(connection.script("pool_snapshot"))
        self._models: list[ServedModel] | None = None
        self._files: dict[str, Files] = {}

    @connection.reaching_redis()
    def publish(self, models: Sequence[ServedModel], files: Mapping[str, Files] | None = None) -> None:
        """Replaces the whole registry. Writes nothing when Redis holds the same one.

        `files` has those of ConfigMaps, by pinned source. They are remembered while any entry names them.
        """
        self._files |= files or {}
        if self._models is None or list(map(id, self._models)) != list(map(id, models)):
            self._models = list(models)
            self._body = msgspec.json.encode(
                sorted(models, key=lambda each: each.name), order="deterministic"
            )
            self._version = hashlib.sha256(self._body).hexdigest()[:16].encode()
        if self._redis.hget(connection.REGISTRY, "version") == self._version:
            return
        revisions = [revision for model in models for revision in model.revisions]
        sources = {each.source for each in revisions if each.source.startswith("configmap://")}
        self._files = {source: each for source, each in self._files.items() if source in sources}
        values = {connection.REVISION.format(id=each.id): msgspec.json.encode(each) for each in revisions}
        for source in sources:
            values[connection.FILES.format(source=source)] = (
                connection.encode(dict(self._files[source])) if source in self._files else b""
            )
        pools = " ".join({each.pool for each in revisions})
        self._publish(
            args=connection.StoredRegistry(self._version, self._body, pools, values).arguments(
                restoring=False
            )
        )

    @connection.reaching_redis()
    def pool_snapshot(self, pool: str) -> PoolSnapshot:
        return connection.read_survey(self._survey(args=[pool, *Stage]))
