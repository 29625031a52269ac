"""What a supervisor tells Redis about the process that it watches."""

import redis

from batchyard.broker import connection
from batchyard.broker.stage_client import REPORT_TTL_MS
from batchyard.messages import Blame, Stage

PATIENCE_SECONDS = 1
"""The supervisor has one thread, and its watch must go on while Redis is frozen."""


class SupervisorClient:
    """Every method raises BrokerUnavailable when Redis cannot be reached."""

    def __init__(self, url: str, password: str | None, pool: str, stage: Stage) -> None:
        self._redis = connection.connect(redis.Redis, url, password, PATIENCE_SECONDS)
        self._vouch = self._redis.register_script(connection.script("renew_lease"))
        self._leave = self._redis.register_script(connection.script("deregister"))
        self._pool, self._stage = pool, stage

    @connection.reaching_redis()
    def ping(self) -> None:
        self._redis.ping()

    @connection.reaching_redis()
    def renew_lease(self, place: str, process: str) -> bool:
        """Renews the process's lease. Says whether it keeps more than one item waiting."""
        return bool(self._vouch(args=[self._pool, self._stage, place, process, REPORT_TTL_MS]))

    @connection.reaching_redis()
    def report_death(
        self, place: str, process: str, why: str, blame: Blame, culprit: tuple[str, Blame] | None
    ) -> None:
        """Tells the gateways that what a dead process held is lost. One item may have a blame of its own."""
        self._leave(args=[self._pool, self._stage, place, process, why, blame, *(culprit or ("", blame))])
