"""What the operator and the supervisor ask of Redis."""

from collections.abc import Sequence

from batchyard.messages import Count, Report, ServedModel, Stage


class Control:
    """Every method raises BrokerUnavailable when Redis cannot be reached."""

    def __init__(self, url: str, password: str | None = None) -> None: ...

    def publish(self, models: Sequence[ServedModel]) -> None:
        """Replaces the whole registry. Writes nothing when Redis holds the same one."""

    def counts(self, pool: str) -> dict[Stage, Count]:
        """Read from the queues and claims themselves, so they cannot drift."""

    def reports(self, pool: str) -> list[Report]:
        """The last heartbeat of each live process."""
