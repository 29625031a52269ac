"""What the operator and the supervisor ask of Redis."""

import hashlib
from collections.abc import Sequence

import msgspec
import redis

from batchyard.broker import wire
from batchyard.messages import ServedModel, Stage


class Control:
    """Every method raises BrokerUnavailable when Redis cannot be reached."""

    def __init__(self, url: str, password: str | None = None) -> None:
        self._redis = wire.connect(redis.Redis, url, password)
        self._publish = self._redis.register_script(wire.script("publish"))
        self._survey = self._redis.register_script(wire.script("survey"))

    @wire.reaching_redis()
    def publish(self, models: Sequence[ServedModel]) -> None:
        """Replaces the whole registry. Writes nothing when Redis holds the same one."""
        body = msgspec.json.encode(sorted(models, key=lambda model: model.name), order="deterministic")
        version = hashlib.sha256(body).hexdigest()[:16].encode()
        if self._redis.hget(wire.REGISTRY, "version") == version:
            return
        revisions = [model.revision for model in models if model.revision]
        pairs = [part for each in revisions for part in (each.id.encode(), msgspec.json.encode(each))]
        self._publish(args=[version, body, *pairs])

    @wire.reaching_redis()
    def survey(self, pool: str) -> wire.Survey:
        return wire.read_survey(self._survey(args=[pool, *Stage]))
