"""Whether an item that was lost is run again, and how."""

from dataclasses import dataclass

from batchyard.errors import ModelError
from batchyard.messages import Blame, Failure

DEATHS = 3
"""Any item may be there when a process is killed, and a slow one may well be there twice."""
DEATHS_ALONE = 2
MOST_DEATHS = 10
"""Even if it was never seen to be the cause: a process may die as it sends an item on."""


@dataclass
class AttemptHistory:
    """Of one item's lost attempts."""

    losses: int = 0
    deaths: int = 0
    deaths_alone: int = 0

    def record(self, why: str, blame: Blame) -> Failure | None:
        """The failure that ends the item, if it is to have no other attempt."""
        self.losses += 1
        self.deaths += blame is not Blame.NONE
        self.deaths_alone += blame is Blame.KILLED
        if blame is Blame.HUNG:
            return Failure.of(ModelError(f"this input hung the model: {why}"))
        is_proven = blame is Blame.KILLED and self.deaths >= DEATHS and self.deaths_alone >= DEATHS_ALONE
        if is_proven or self.deaths >= MOST_DEATHS:
            return Failure.of(ModelError(f"this input ended its process {self.deaths} times: {why}"))
        return None

    @property
    def is_quarantined(self) -> bool:
        return self.deaths > 0

    @property
    def avoids_shm(self) -> bool:
        """Whatever keeps losing it may be shared memory."""
        return self.losses > 1
