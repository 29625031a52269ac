"""The rules by which a supervisor finds that its stage process has hung, and assigns the blame for a death.

The stage process writes a `ProcessActivity` to its crash state file before each call of a model or processor.
The supervisor reads that file, which survives any kind of death.

A *hang* is one call that takes too long. A process is *stuck* when its heartbeat or its scheduling loop stops
outside any call. It is *frozen* while a signal has stopped it.
"""

from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from batchyard.messages import Blame

MIN_CALL_LIMIT_SECONDS = 5
"""No call is treated as a hang sooner than this."""
HANG_FACTOR = 4
"""A call may be a hang once it has taken this many times as long as the slowest call before it."""
HALF_LIFE_SECONDS = 600
"""The half-life with which a slow call is forgotten."""
LATE_SECONDS = 2
"""A heartbeat that is this late has been kept from running, so the supervisor steps in."""
LOADING_FACTOR = 10
"""A process may pause this many times as long while it starts or loads a model, which can hold the GIL."""
LOAD_DEATHS = 3
"""After this many deaths in a row during a revision's load, its loads back off."""
LOAD_BACKOFF_SECONDS = 30
MAX_LOAD_BACKOFF_SECONDS = 600
MAX_REMEMBERED_REVISIONS = 32


class CallPace(Struct, frozen=True, array_like=True):
    """How long a revision's calls have taken, from which the time limit of its next call follows."""

    slowest: float = 0
    """The seconds of the slowest recent call."""
    largest: float = 0
    """The number of items in the largest recent call, or 0 until a call has ended."""
    overruns: int = 0
    """How many times the first call has been killed as a hang."""
    first: float = 0
    """The seconds that the first call after a load took."""
    at: float = 0
    """When `slowest` and `largest` were last updated."""


class ModelCall(Struct, frozen=True, array_like=True):
    """One call of a model's or a processor's code, on `count` items."""

    number: int
    revision: str
    """The key under which the call's pace is kept: the revision's id, with a suffix for some calls."""
    first_item: str
    count: int
    timeout: float
    pace: CallPace
    is_first: bool = False
    """Whether this is the first call since the revision was loaded."""

    def pace_after(self, seconds: float, now: float) -> CallPace:
        """Return the revision's pace after this call has taken `seconds`.

        Slow calls are gradually forgotten, so that one freeze or one compilation does not hide every later
        hang.
        """
        pace = self.pace
        if not pace.largest:  # The first call is all that is known until the second call replaces it.
            return CallPace(seconds, self.count, first=seconds)
        if self.is_first:
            return replace(pace, first=seconds)
        decay = 0.5 ** (max(now - pace.at, 0) / HALF_LIFE_SECONDS)
        return CallPace(
            max(decay * pace.slowest, seconds), max(decay * pace.largest, self.count), 0, pace.first, now
        )

    def time_limit(self, *, others_wait: bool) -> float:
        """Return the seconds after which this call counts as a hang.

        The limit is normally the model's timeout, or twice the slowest call if that is more. If other items
        are waiting, an unusually slow call gets as little as a quarter of the timeout, so that they still
        have time to be replayed. The very first call may be compiling, so it gets the whole timeout, doubled
        for each time that it has been killed.
        """
        largest, overruns = self.pace.largest, self.pace.overruns
        slowest = max(self.pace.slowest, self.pace.first * self.is_first)
        longest = max(self.timeout, 2 * slowest, MIN_CALL_LIMIT_SECONDS) * 2.0**overruns
        if not largest or not others_wait:
            return longest
        usual = slowest * max(self.count / largest, 1)
        return min(max(self.timeout / 4, HANG_FACTOR * usual, MIN_CALL_LIMIT_SECONDS), longest)


class LoadCrashes(Struct, frozen=True, array_like=True):
    """The deaths in a row during the load of one revision, with the cause and time of the last."""

    count: int
    why: str
    at: float

    def backoff_reason(self, now: float) -> str | None:
        """Return why the revision may not be loaded yet, or None if it may."""
        wait = min(LOAD_BACKOFF_SECONDS * 2.0 ** (self.count - LOAD_DEATHS), MAX_LOAD_BACKOFF_SECONDS)
        if self.count < LOAD_DEATHS or now >= self.at + wait:
            return None
        return f"loading it ended its process {self.count} times: {self.why}"


class ProcessActivity(Struct, tag="notes.1"):
    """What a stage process is doing. The process writes it, and its supervisor reads it."""

    process: str
    shm_domain: str = field(name="place", default="")
    calls: list[ModelCall] = field(default_factory=list)
    loads: list[str] = field(default_factory=list)
    """The revisions that are being loaded."""
    started: bool = False
    heartbeats: int = field(name="beats", default=0)
    """The number of heartbeats so far."""
    loop_passes: int = field(name="looks", default=0)
    """The number of passes of the scheduling loop so far."""
    has_work: bool = False
    is_ready: bool = False
    last_death: str | None = None
    """What ended the process that this one replaces."""
    fatal_error: str = field(name="last_words", default="")
    """The fatal error with which the process is about to exit."""
    paces: dict[str, CallPace] = field(default_factory=dict)
    """The paces that earlier processes measured, by revision id."""
    crashes: dict[str, LoadCrashes] = field(default_factory=dict)
    """The loads during which earlier processes died, by revision id."""


class CrashReport(NamedTuple):
    """Why a process died, and how far its items are to blame."""

    why: str
    blame: Blame = Blame.NONE
    """The blame of every item that the process had claimed, except the culprit."""
    culprit: tuple[str, Blame] | None = None
    """The id of the one item that caused the death, if that is known, and its blame."""


def assign_blame(activity: ProcessActivity, why: str, hung: ModelCall | None = None) -> CrashReport:
    """Decide which items are to blame for a death. `hung` is the call that the process was killed for.

    An item is the culprit only if nothing else can have been the cause: no other item, and no load. Otherwise
    every claimed item is a suspect. After a hang, the other calls are ignored, but a load still counts.
    """
    calls = [hung] if hung else activity.calls
    if len(calls) == 1 and calls[0].count == 1 and not activity.loads:
        return CrashReport(why, culprit=(calls[0].first_item, Blame.HUNG if hung else Blame.CRASHED))
    return CrashReport(why, Blame.SUSPECT)


def activity_after_crash(
    dead: ProcessActivity, process: str, why: str, hung: ModelCall | None, now: float
) -> ProcessActivity:
    """Return the activity that the next process starts with, which carries over what the dead one learnt."""
    paces = {call.revision: call.pace for call in dead.calls}
    if hung and not hung.pace.largest:
        paces[hung.revision] = CallPace(overruns=hung.pace.overruns + 1)
    counts = {id: dead.crashes[id].count if id in dead.crashes else 0 for id in dead.loads}
    crashes = {id: LoadCrashes(count + 1, why, now) for id, count in counts.items()}
    return ProcessActivity(
        process,
        last_death=why,
        paces=dict([*dead.paces.items(), *paces.items()][-MAX_REMEMBERED_REVISIONS:]),
        crashes=dict([*dead.crashes.items(), *crashes.items()][-MAX_REMEMBERED_REVISIONS:]),
    )


class HangDetector:
    """Watches the activity of one stage process, and says when a call has hung or the process is stuck.

    The supervisor's main thread calls `observe` at each tick, and its probe thread only reads. The detector
    has no clock: it adds up the seconds that it is given. So time in which both processes were frozen never
    counts against a call.
    """

    def __init__(self, activity: ProcessActivity) -> None:
        self.activity = activity
        self._call_seconds: dict[int, float] = {}
        self._since_heartbeat = self._heartbeat_stuck = self._loop_stuck = 0.0

    def observe(self, activity: ProcessActivity, seconds: float, *, frozen: bool) -> None:
        """Take note of the process's latest activity, `seconds` after the last observation."""
        before, self.activity = self.activity, activity
        awake = 0 if frozen else seconds
        self._call_seconds = {
            each.number: self._call_seconds[each.number] + awake if each.number in self._call_seconds else 0
            for each in activity.calls
        }
        if frozen:
            stuck = seconds
        elif any(self._call_seconds.values()):  # A long call explains a pause, and has its own time limit.
            stuck = 0
        else:
            stuck = seconds / LOADING_FACTOR if activity.loads or not activity.started else seconds
        has_heartbeat, has_loop_pass = (
            activity.heartbeats != before.heartbeats,
            activity.loop_passes != before.loop_passes,
        )
        self._since_heartbeat = 0 if has_heartbeat else self._since_heartbeat + seconds
        self._heartbeat_stuck = 0 if has_heartbeat else self._heartbeat_stuck + stuck
        self._loop_stuck = 0 if has_loop_pass or not activity.has_work else self._loop_stuck + stuck

    def reset_stuck_timers(self) -> None:
        """Forget the time spent stuck. Call it while Redis is away, which stops both heartbeat and loop."""
        self._heartbeat_stuck = self._loop_stuck = 0

    @property
    def stuck_seconds(self) -> float:
        """How long the heartbeat or the scheduling loop has stopped, with no running call to explain it."""
        return max(self._heartbeat_stuck, self._loop_stuck)

    @property
    def is_late(self) -> bool:
        """Whether the heartbeat or the scheduling loop has paused for so long that the lease is in danger."""
        return max(self._since_heartbeat, self._loop_stuck) >= LATE_SECONDS

    @property
    def is_busy(self) -> bool:
        return bool(self.activity.calls or self.activity.loads)

    def hung_call(self, *, others_wait: bool) -> ModelCall | None:
        """Return a call that has exceeded its time limit, if there is one."""
        calls = self.activity.calls
        return next(
            (c for c in calls if self._call_seconds[c.number] > c.time_limit(others_wait=others_wait)), None
        )
