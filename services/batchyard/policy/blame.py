"""Decides what caused the death of a stage process, and how the next process finds out if that is unclear.

A death is blamed on a call or a load only if nothing else can have caused it. When both were running, the
next process keeps them apart, in two steps. After one such death, the quarantined items of the models that
were running wait until the load has ended. After two, all of their items do. The load then either ends, or
dies alone and is found guilty. So a model that keeps crashing can neither get a neighbour's load refused, nor
keep it from ever ending.
"""

from typing import NamedTuple, TypeVar

from batchyard.messages import Blame
from batchyard.policy.process_activity import (
    CLOSE_STRIKES,
    LOAD_DEATHS,
    CallPace,
    LoadCrashes,
    LoadHangs,
    LoadInterruptions,
    ProcessActivity,
    RecordedCall,
)

MAX_REMEMBERED_REVISIONS = 32
CULPRIT_SECONDS = 60
"""How long a revision that has caused a death is taken to be the cause of the next, rather than a load."""
MAX_BYSTANDERS = 3
"""If more revisions than this have run at the deaths during one load, the load is all that those share."""
MAX_HEAD_START_SECONDS = 2

T = TypeVar("T")


class CrashReport(NamedTuple):
    """Why a process died, and how far its items are to blame."""

    why: str
    blame: Blame = Blame.NONE
    """The blame of every item that the process had claimed, except the culprit."""
    culprit: tuple[str, Blame] | None = None
    """The id of the one item that caused the death, if that is known, and its blame."""


class HeldBack(NamedTuple):
    """The revisions whose items may not run while a load does."""

    all_items: frozenset[str] = frozenset()
    quarantined_items: frozenset[str] = frozenset()


def assign_blame(
    activity: ProcessActivity, why: str, hung: RecordedCall | None = None, now: float = 0
) -> CrashReport:
    """Decide which items are to blame for a death. `hung` is the call that the process was killed for.

    An item is the culprit if it was alone in the guilty call. Otherwise every claimed item is a suspect.
    """
    if (call := _guilty_call(activity, hung, now)) and call.count == 1:
        return CrashReport(why, culprit=(call.first_item, Blame.HUNG if hung else Blame.CRASHED))
    return CrashReport(why, Blame.SUSPECT)


def activity_after_crash(
    dead: ProcessActivity, process: str, why: str, hung: RecordedCall | None, now: float
) -> ProcessActivity:
    """Return the activity that the next process starts with, which carries over what the dead one learnt."""
    guilty = _guilty_call(dead, hung, now)
    paces = {call.pace_key: call.pace for call in dead.calls}
    if hung and not hung.pace.largest:
        paces[hung.pace_key] = CallPace(overruns=hung.pace.overruns + 1)
    crashes, interruptions = {}, {}
    for id in dead.loads:
        count = dead.crashes[id].count if id in dead.crashes else 0
        before = dead.interruptions.get(id, LoadInterruptions())
        running = {*(call.revision_id for call in dead.calls), *dead.loads, *dead.closes} - {id}
        if others := {guilty.revision_id} if guilty else running:
            interruptions[id] = LoadInterruptions(before.deaths + 1, before.revisions | others)
        if not guilty:
            is_cause = not others or count >= LOAD_DEATHS or len(before.revisions | others) > MAX_BYSTANDERS
            # A death that may have had another cause is never the one that gets a load refused.
            crashes[id] = LoadCrashes(count + 1 if is_cause else min(count + 1, LOAD_DEATHS - 1), why, now)
    strikes = 1 if dead.calls or dead.loads else CLOSE_STRIKES
    closes = {} if guilty else {id: dead.close_strikes.get(id, 0) + strikes for id in dead.closes}
    return ProcessActivity(
        process,
        last_death=why,
        paces=remember(dead.paces, paces),
        crashes=remember(dead.crashes, crashes),
        interruptions=remember(dead.interruptions, interruptions),
        culprits=remember(dead.culprits, {guilty.revision_id: now} if guilty else {}),
        hung_loads=dead.hung_loads,
        has_several_models=dead.has_several_models,  # A load may take the GIL before the registry is read.
        working_set=dead.working_set,
        close_strikes=remember(dead.close_strikes, closes),
    )


def record_hung_load(activity: ProcessActivity, revision: str, why: str, limit: float, now: float) -> None:
    """Back off from a load that has hung. The wait starts at a load's `limit`, and doubles thrice."""
    count = activity.hung_loads[revision].count if revision in activity.hung_loads else 0
    hangs = LoadHangs(count + 1, why, now + limit * 2 ** min(count, 3))
    activity.hung_loads = remember(activity.hung_loads, {revision: hangs})


def held_back_for(load: str, activity: ProcessActivity, now: float) -> HeldBack:
    """Return what must wait while this revision loads, because it was running when earlier loads died."""
    record, crashes = activity.interruptions.get(load), activity.crashes.get(load)
    if not record or (crashes and crashes.count >= LOAD_DEATHS):  # A guilty load needs no further proof.
        return HeldBack()
    # A known culprit may interrupt a load once more, so that a single bad item fails before the load begins
    # in earnest, and does not cost a second one.
    unproven = record.revisions - recent_culprits(activity, now)
    if record.deaths >= (2 if unproven else 3):
        return HeldBack(all_items=record.revisions)
    return HeldBack(quarantined_items=unproven)


def head_start(load_seconds: float) -> float:
    """Return how long a newly loaded model has for its waiting items, before a likely crash may undo it."""
    return min(load_seconds / 4, MAX_HEAD_START_SECONDS)


def recent_culprits(activity: ProcessActivity, now: float) -> frozenset[str]:
    return frozenset(id for id, at in activity.culprits.items() if now - at < CULPRIT_SECONDS)


def remember(known: dict[str, T], news: dict[str, T]) -> dict[str, T]:
    """Merge two records by revision id. Only the latest are kept, so the crash state file stays small."""
    older = [(id, value) for id, value in known.items() if id not in news]
    return dict([*older, *news.items()][-MAX_REMEMBERED_REVISIONS:])


def _guilty_call(activity: ProcessActivity, hung: RecordedCall | None, now: float) -> RecordedCall | None:
    """Return the call that caused a death, or None if that is not known or it was no call.

    While the GIL is held, every thread stands still, so the call that ran out of time need not be the cause.
    """
    if hung and not activity.is_gil_held:
        return hung
    if len(activity.calls) != 1:
        return None
    (call,), is_alone = activity.calls, not activity.loads and not activity.closes
    has_crashed_before = call.revision_id in recent_culprits(activity, now) and not any(
        activity.crashes[id].count >= LOAD_DEATHS for id in activity.loads if id in activity.crashes
    )
    return call if is_alone or activity.fatal_error or (has_crashed_before and not activity.closes) else None
