"""Decides when a gateway may send shadow copies to a pool, so that live requests barely notice them.

A low priority is not enough. A stage's fair share favours a quiet revision, which a candidate is, and no
batch can be interrupted once it runs. So a gateway has only one small group of copies in a pool at a time.

- While the pool has spare capacity, copies go one by one, at moments when no live request is in flight.
- Otherwise they get a small share of the time, so that a rollout under full load still comes to an end.
"""

import math
from collections.abc import Sequence

from batchyard.messages import Stage, StageTiming

BUSY_SHARE = 0.025
"""The share of a busy pool's time that copies may take. The gateways that have copies split it evenly."""
MAX_SPARE_LOAD = 0.8
"""A pool has spare capacity while it is in use for less than this share of the time."""
LOAD_DECAY_SECONDS = 1.0
"""The time constant with which past load is forgotten."""
PROBE_WEIGHT = 0.1
"""How much one request counts in the estimate of the load that others put on the pool."""
NOTICEABLE_WAIT_SECONDS = 0.002
"""An idle stage claims an item sooner than this."""
MAX_SLOWDOWN = 2
"""Even in spare time, what a copy takes beyond this multiple of its live request counts against the share."""
BURST_SECONDS = 1.0
"""An unused share is kept for this long."""
OVERHEAD_SECONDS = 0.0005
"""What a copy costs the gateway and Redis."""
MAX_COPY_INPUTS = 16
"""The most inputs in a group of copies. Of a longer list, only this many are copied."""
GROUP_SECONDS, GROUP_LATENCY_SHARE = 0.05, 0.4
"""The most time that a group should take: in seconds, and as a share of a live request's latency."""
RELOAD_PAUSE_FACTOR, MAX_RELOAD_PAUSE_SECONDS = 20, 300.0


def work_seconds(timings: Sequence[StageTiming], device_seconds: float, inputs: int) -> float:
    """Return what a request cost the pool. `timings` are one item's, and `device_seconds` the request's."""
    in_workers = sum(each.work for each in timings if each.stage is not Stage.INFER) / 1000
    return OVERHEAD_SECONDS + device_seconds + inputs * in_workers


def longest_wait(timings: Sequence[StageTiming]) -> float:
    return max((each.wait for each in timings), default=0) / 1000


def group_length(sizes: Sequence[int], seconds_per_input: float, live_latency: float) -> int:
    """Return how many of the waiting copies, which have these numbers of inputs, go together.

    A group can share a batch, so it gets more evidence than single copies would out of the same time.
    """
    seconds = min(GROUP_SECONDS, GROUP_LATENCY_SHARE * live_latency)
    room = min(seconds / seconds_per_input, MAX_COPY_INPUTS) if seconds_per_input else MAX_COPY_INPUTS
    for count, size in enumerate(sizes):
        if (room := room - size) < 0:
            return max(count, 1)
    return len(sizes)


def reload_pause(waited: float) -> float:
    """Return how long copies pause after they have waited for an evicted candidate to be loaded again.

    The cache is then too small for everything in use, and each such load may evict a model that has callers.
    """
    return min(RELOAD_PAUSE_FACTOR * waited, MAX_RELOAD_PAUSE_SECONDS)


class ShadowPacer:
    """Estimates one pool's load from the live requests of its shadowed models, and paces the copies by it.

    The load has two parts. One is the share of the time in which this gateway has such a request in flight.
    The other comes from other gateways and other models. It is the share of *probes* that had to wait, where
    a probe is a request that was sent while this gateway had neither a live request nor a copy in flight.
    """

    def __init__(self, now: float) -> None:
        self.gateways = 1
        """How many gateways have copies for the pool, counting this one."""
        self._live, self._has_copies = 0, False
        self._own_load, self._own_load_at = 1.0, now  # A pool counts as busy until it is seen not to be.
        self._others_load = 0.0
        self._paid_until = now
        """When the time that earlier copies took will have been made up for."""

    @property
    def is_idle(self) -> bool:
        """Whether a request that is sent now is a probe."""
        return not (self._live or self._has_copies)

    def add_live(self, change: int, now: float) -> None:
        """Count a live request in, with 1, or out, with -1."""
        self._own_load, self._own_load_at = self._own_load_now(now), now
        self._live += change

    def record_probe(self, waited: float) -> None:
        self._others_load += PROBE_WEIGHT * ((waited > NOTICEABLE_WAIT_SECONDS) - self._others_load)

    def has_spare_capacity(self, now: float) -> bool:
        return 1 - (1 - self._own_load_now(now)) * (1 - self._others_load) < MAX_SPARE_LOAD

    def may_send(self, now: float) -> bool:
        return now >= self._paid_until and not (self._live and self.has_spare_capacity(now))

    def start_copies(self) -> None:
        self._has_copies = True

    def end_copies(self, seconds: float, live_seconds: float, now: float) -> None:
        """Charge for a group that took `seconds`.

        `live_seconds` is the time of the same requests when they were live, or 0 if the pool was busy.
        """
        self._has_copies = False
        charged = max(seconds - MAX_SLOWDOWN * live_seconds, 0)
        self._paid_until = max(self._paid_until, now - BURST_SECONDS) + charged * self.gateways / BUSY_SHARE

    def _own_load_now(self, now: float) -> float:
        kept = math.exp((self._own_load_at - now) / LOAD_DECAY_SECONDS)
        return kept * self._own_load + (1 - kept) * bool(self._live)
