"""Decides how many replicas a stage gets. Pure: it is given the time and what it returned before."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from batchyard.messages import Count
from batchyard.resources.specs import WorkerSpec

History = Mapping[int, float]
"""When each number of replicas was last needed."""


class Decision(NamedTuple):
    replicas: int
    history: History


def decide(
    spec: WorkerSpec, idle_seconds: float, *, current: int, count: Count | None, history: History, now: float
) -> Decision:
    """The most replicas that were needed in the last `idle_seconds`: so up at once, and down late.

    What we did not see may have been busy. With no count, or no history as after a restart, the
    `current` replicas are taken to be needed now.
    """
    if count is None or not history:
        history = {current: now}
    if count is not None:
        needed = min(math.ceil((count.waiting + count.held) / spec.target_requests), spec.max_replicas)
        recent = {replicas: last for replicas, last in history.items() if now - last < idle_seconds}
        history = recent | {needed: now}
    return Decision(max(spec.min_replicas, min(max(history), spec.max_replicas)), history)
