"""Decides which models a process fetches, loads and evicts.

`plan` makes the decisions, and the stage's `ModelCache` carries them out. A revision is wanted either because
items are queued for it, or as a *preload*: it is pinned, it is an update's successor, `/load` asked for
it, or it was in the *working set* of the process that this one replaces.
"""

import heapq
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from batchyard.policy.cache_entries import (
    CacheEntry,
    CacheLimits,
    CachePhase,
    CacheUsage,
    Demand,
    Demands,
    E,
    loaded_bases,
    pinned_others,
)
from batchyard.policy.evictions import EvictionPlanner
from batchyard.policy.process_activity import RecentUse
from batchyard.resources.quantities import format_bytes

OVERDUE_SECONDS = 5.0
"""A model that has waited this long for a load goes before every model that has not."""
FIRST_USE_SECONDS = 5.0
"""How long a model that `/load` asked for is kept for its first request."""
OVERTAKE_SECONDS = 10.0
"""How long a load may run before the next one starts beside it.

Loads normally run one at a time, because libraries patch global state while they load.
"""
SHORT_LOAD_SHARE = 1 / 4
"""A model that last took 8 s to load waits up to 2 s for loads of under 2 s. No such wait exceeds 5 s."""
WORKING_SET_SECONDS = 10.0
"""A model that has run this recently is in the working set. A new process has as long to begin its load."""
MAX_WORKING_SET = 32
MAX_FETCHES = 16
MAX_PRELOADS = 4
MAX_ABANDONED = 8
"""How many loads and closes that never returned a process may carry, before it is restarted."""
ABANDONED_HEADROOM = 1.25
"""With the memory that those hold, the models may take this many times the cache's limit."""


@dataclass
class CachePlan:
    """What a cache should do now."""

    fetch: list[CacheEntry] = field(default_factory=list)
    """The revisions to start downloading."""
    refuse: dict[CacheEntry, str] = field(default_factory=dict)
    """The revisions that can never fit, each with the reason."""
    drain: list[CacheEntry] = field(default_factory=list)
    """The revisions to evict, each as soon as it has no users."""
    next: CacheEntry | None = None
    """The revision that is next to load, for which the evictions make room."""
    load: bool = False
    """Whether `next` fits already, and so may start to load."""


def plan(entries: Collection[CacheEntry], demands: Demands, limits: CacheLimits, now: float) -> CachePlan:
    """Decide what to download, which revision to load next, and what to evict for it."""
    wanted = [entry for entry in entries if entry.revision.id in demands and entry.retry_at <= now]
    wanted.sort(key=lambda entry: urgency(demands[entry.revision.id], now), reverse=True)
    present = [
        entry
        for entry in entries
        if entry.phase in (CachePhase.LOADING, CachePhase.LOADED, CachePhase.CLOSING)
    ]
    evictions = EvictionPlanner(entries, present, demands, limits, now)
    result = CachePlan(fetch=_choose_fetches(wanted, demands), drain=evictions.unwanted)
    # A fine-tune of a loaded base takes milliseconds, so it and a whole model do not wait for each other.
    bases = loaded_bases(present)
    running_loads = {
        entry.place in bases
        for entry in present
        if entry.phase is CachePhase.LOADING and now - entry.phase_since < OVERTAKE_SECONDS
    }
    stalled = [entry for entry in present if entry.is_stalled]
    upcoming = result.fetch + [e for e in wanted if e.phase in (CachePhase.FETCHING, CachePhase.FETCHED)]
    is_room_awaited, longest_load = False, math.inf
    for entry in (entry for entry in wanted if entry.phase is CachePhase.FETCHED):
        demand, is_quick = demands[entry.revision.id], entry.place in bases
        may_start_load = is_quick not in running_loads
        if is_quick and not may_start_load:
            continue
        if is_room_awaited and entry.place not in evictions.resident_bases:
            continue
        if not is_quick and (entry.load_seconds or math.inf) > longest_load:
            continue
        if why := why_cannot_fit(entry, present, limits):
            result.refuse[entry] = why
        elif stalled and not limits.fits({*stalled, *pinned_others(entry, present), entry}):
            continue  # It needs the memory of a load that may never end, so smaller models go past it.
        elif _waits_for_shorter_load(entry, upcoming, now):
            longest_load = SHORT_LOAD_SHARE * entry.load_seconds  # Only those short loads may start.
        elif may_start_load:
            victims = evictions.victims(entry, demand.may_preempt)
            if victims is None and not demand.may_preempt:
                continue
            if victims is None and evictions.resident_bases and entry.place not in evictions.resident_bases:
                is_room_awaited = True  # Only those bases' fine-tunes may load, until their time is up.
                continue
            # A series of preloads reuses one place in the cache, instead of evicting one model after another.
            if victims != [] and not demand.items and evictions.has_unused_preload:
                continue
            # No other model may load while this one waits for room, or a large model would never get any.
            result.next, result.load = entry, limits.fits([*present, entry])
            result.drain += victims or []
            break
    if result.next is None:  # The cache may be overfull, if a model was larger than expected.
        result.drain += evictions.victims(None, may_preempt=True) or []
    return result


def without_settled(entries: Collection[E], limits: CacheLimits) -> list[E]:
    """Return the entries that `plan` must see. Planning for a thousand would take longer than a load does.

    While everything fits, no plan changes a loaded fine-tune, so one of them can stand for its base.
    """
    loaded, kept, bases, left_out_bytes = CachePhase.LOADED, [], set(), 0
    for entry in entries:
        if (
            entry.base
            and entry.phase is loaded
            and entry.in_registry
            and not (entry.draining or entry.unload_requested)
        ):
            if entry.base.id in bases:
                left_out_bytes += entry.nbytes
                continue
            bases.add(entry.base.id)
        kept.append(entry)
    usage = CacheUsage(entry for entry in kept if entry.phase is not CachePhase.COLD)
    usage.nbytes += left_out_bytes
    return kept if usage.fits(limits) else list(entries)


def urgency(demand: Demand, now: float) -> tuple[float, float, bool]:
    """Return a sort key by which the greatest demand loads first.

    Overdue revisions go in the order of their waits. The others go by queued items times waiting time, so
    that each load serves many callers. Among preloads, those that may evict a model in use go first.
    """
    waited = max(now - demand.since, 0)
    return (waited if waited >= OVERDUE_SECONDS else 0), demand.items * (waited + 1), demand.may_preempt


def working_set(entries: Iterable[CacheEntry], now: float) -> dict[str, RecentUse]:
    """Return the revisions that a replacement process should load at once.

    Recent use is counted back from the start of a running batch, which may have hung and be keeping every
    model from running. A reload does not count as a use, so a model that crashes its process without being
    called soon leaves the set.
    """
    held = [e for e in entries if e.is_restored or (e.phase is CachePhase.LOADED and not e.draining)]
    since = min((entry.served_at for entry in held if entry.users), default=now) - WORKING_SET_SECONDS
    latest = heapq.nlargest(MAX_WORKING_SET, held, key=lambda entry: entry.served_at)
    return {e.revision.id: RecentUse(e.load_seconds, e.served_at) for e in latest if e.served_at > since}


def load_limit(entry: CacheEntry, limits: CacheLimits) -> float:
    """Return how long a load may run. One that has ended before always gets twice as long as it then took."""
    return max(limits.load_seconds, math.ceil(2 * entry.load_seconds))


def is_stalled(entry: CacheEntry, demands: Demands, limits: CacheLimits, now: float) -> bool:
    """Return whether a load must give up its place, because it may have hung or is no longer wanted."""
    if entry.phase is not CachePhase.LOADING:
        return False
    patience = _patience(entry, limits) if _is_wanted(entry, demands) else OVERTAKE_SECONDS
    return now - entry.phase_since >= patience


def must_abandon(entry: CacheEntry, demands: Demands, limits: CacheLimits, now: float) -> bool:
    """Return whether to stop waiting for a load or a close. An unwanted load is given up sooner."""
    if entry.phase is CachePhase.LOADING:
        limit = load_limit(entry, limits) if _is_wanted(entry, demands) else _patience(entry, limits)
        return now - entry.phase_since >= limit
    is_closing = entry.phase is CachePhase.CLOSING and not entry.users
    return is_closing and now - entry.phase_since >= limits.close_seconds


def why_restart(
    abandoned: Collection[CacheEntry], held: Iterable[CacheEntry], limits: CacheLimits
) -> str | None:
    """Return why abandoned loads and closes take too much to go on beside the `held` models, or None."""
    names = ", ".join(sorted({entry.revision.model for entry in abandoned})[:3])
    if len(abandoned) > MAX_ABANDONED:
        return f"{len(abandoned)} loads and closes never returned, such as those of {names}"
    lost = sum(entry.nbytes for entry in abandoned)
    if lost + min(CacheUsage(held).nbytes, limits.nbytes) > ABANDONED_HEADROOM * limits.nbytes:
        return (
            f"{format_bytes(lost)} is held by loads and closes that never returned, such as those of {names}"
        )
    return None


def why_cannot_fit(entry: CacheEntry, present: Iterable[CacheEntry], limits: CacheLimits) -> str | None:
    """Return why no eviction could make room for a revision, or None if some could."""
    pinned = CacheUsage(pinned_others(entry, present))
    if pinned.fits(limits, entry):
        return None
    if entry.place not in pinned.places and len(pinned.places) >= limits.models:
        return (
            f"pinned models take all {limits.models} places in the cache: raise cache.maxModels, or unpin one"
        )
    needed = format_bytes(CacheUsage([entry]).nbytes) + (" with its base" if entry.base else "")
    pins = f", of which pinned models take {format_bytes(pinned.nbytes)}" if pinned.nbytes else ""
    return (
        f"it needs {needed}, and the cache holds {format_bytes(int(limits.nbytes))}{pins}:"
        " raise cache.maxMemory"
    )


def _waits_for_shorter_load(entry: CacheEntry, upcoming: Iterable[CacheEntry], now: float) -> bool:
    """Return whether a far shorter load goes first. No load waits for a fine-tune, which loads beside it."""
    short = SHORT_LOAD_SHARE * entry.load_seconds
    return now - entry.phase_since < min(short, OVERDUE_SECONDS) and any(
        0 < each.load_seconds < short and not each.base for each in upcoming
    )


def _patience(entry: CacheEntry, limits: CacheLimits) -> float:
    """Return how long a load may run before it is suspected of having hung."""
    return max(limits.stall_seconds, 2 * entry.load_seconds)


def _is_wanted(entry: CacheEntry, demands: Demands) -> bool:
    return entry.in_registry or entry.revision.id in demands


def _choose_fetches(wanted: list[CacheEntry], demands: Demands) -> list[CacheEntry]:
    """Return the downloads to start. Preloads have a limit of their own, so they cannot crowd out callers."""
    cold = [entry for entry in wanted if entry.phase is CachePhase.COLD]
    started = [entry for entry in wanted if entry.phase in (CachePhase.FETCHING, CachePhase.FETCHED)]
    free_fetches = MAX_FETCHES - sum(entry.phase is CachePhase.FETCHING for entry in started)
    started_preloads = (entry for entry in started if not demands[entry.revision.id].items)
    free_preloads = MAX_PRELOADS - sum(
        entry.is_restored or demands[entry.revision.id].may_preempt for entry in started_preloads
    )
    with_items = [entry for entry in cold if demands[entry.revision.id].items]
    preloads = [entry for entry in cold if not demands[entry.revision.id].items]
    return with_items[: max(free_fetches, 0)] + preloads[: max(free_preloads, 0)]
