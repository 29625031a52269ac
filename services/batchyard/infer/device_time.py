"""Shares the device's busy time among the items that used it, so that the gateway can count it by key."""

from collections import defaultdict
from collections.abc import Sequence

from batchyard.broker.stage_client import ForwardedItem
from batchyard.messages import count_items, read_chunk_id
from batchyard.stage.jobs import Outcome, item_of


def share_batch_time(seconds: float, outcomes: Sequence[Outcome]) -> None:
    """Give each item of a batch an equal share of its time, whether the item succeeded or failed."""
    counts = [count_items(item_of(each)) for each in outcomes]
    each_item = seconds / max(sum(counts), 1)
    for outcome, count in zip(outcomes, counts, strict=True):
        _set_seconds(outcome, each_item * count)


class StepTimeShares:
    """Shares the time of each step of a streaming batch among the items that had not ended before it.

    An item's share is sent with its next chunk or its outcome, so each reply reports only new time.
    """

    def __init__(self) -> None:
        self._unsent = defaultdict[str, float](float)

    def share(self, seconds: float, items: Sequence[str], outputs: Sequence[Outcome]) -> None:
        """Share one step's time among `items`. `outputs` are the chunks and the outcomes that it produced."""
        for item in items:
            self._unsent[item] += seconds / len(items)
        for output in outputs:
            item, _ = read_chunk_id(item_of(output))
            _set_seconds(output, self._unsent.pop(item, 0))


def _set_seconds(outcome: Outcome, seconds: float) -> None:
    (outcome.payload if isinstance(outcome, ForwardedItem) else outcome).device_seconds = seconds
