"""When a stage process has hung or is stuck, and what its death says about the work that it was doing."""

from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from batchyard.messages import Blame

SHORTEST_SECONDS = 5
"""No call is cut sooner."""
UNUSUAL = 4
"""A call may be a hang when it has taken this many times as long as the slowest before it."""
HALF_LIFE_SECONDS = 600
LATE_SECONDS = 2
"""A heartbeat that is this late has been kept from running."""
LOADING_ALLOWANCE = 10
"""A start or a load may hold the GIL this many times as long as a loop may stand still."""
LOAD_DEATHS = 3
LOAD_BACKOFF_SECONDS = 30
LONGEST_LOAD_BACKOFF_SECONDS = 600
REMEMBERED = 32


class CallPace(Struct, frozen=True, array_like=True):
    """What a revision's calls have taken."""

    slowest: float = 0
    largest: float = 0
    """In items. 0 until a call has ended."""
    overruns: int = 0
    """How often the first call has been cut."""
    first: float = 0
    """What the first call after a load took."""
    at: float = 0


class ModelCall(Struct, frozen=True, array_like=True):
    """One run of an author's code."""

    number: int
    revision: str
    first_item: str
    count: int
    timeout: float
    pace: CallPace
    is_first: bool = False

    def pace_after(self, seconds: float, now: float) -> CallPace:
        """Slow calls fade, so that one freeze or one compilation does not hide every later hang."""
        pace = self.pace
        if not pace.largest:  # all that is known until the second call, which replaces it
            return CallPace(seconds, self.count, first=seconds)
        if self.is_first:
            return replace(pace, first=seconds)
        kept = 0.5 ** (max(now - pace.at, 0) / HALF_LIFE_SECONDS)
        return CallPace(
            max(kept * pace.slowest, seconds), max(kept * pace.largest, self.count), 0, pace.first, now
        )

    def time_limit(self, *, others_wait: bool) -> float:
        """The model's timeout; or, if it is unusually slow and in the way, a quarter of that.

        The others then have time to be run again. A first call may be compiling, so it is given the
        whole timeout, and twice as long after each time that it has been cut.
        """
        largest, overruns = self.pace.largest, self.pace.overruns
        slowest = max(self.pace.slowest, self.pace.first * self.is_first)
        longest = max(self.timeout, 2 * slowest, SHORTEST_SECONDS) * 2.0**overruns
        if not largest or not others_wait:
            return longest
        usual = slowest * max(self.count / largest, 1)
        return min(max(self.timeout / 4, UNUSUAL * usual, SHORTEST_SECONDS), longest)


class LoadCrashes(Struct, frozen=True, array_like=True):
    """Deaths in a row during the load of one revision."""

    count: int
    why: str
    at: float

    def backoff_reason(self, now: float) -> str | None:
        wait = min(LOAD_BACKOFF_SECONDS * 2.0 ** (self.count - LOAD_DEATHS), LONGEST_LOAD_BACKOFF_SECONDS)
        if self.count < LOAD_DEATHS or now >= self.at + wait:
            return None
        return f"loading it ended its process {self.count} times: {self.why}"


class ProcessActivity(Struct, tag="notes.1"):
    """What a stage process is doing, as its supervisor reads it."""

    process: str
    place: str = ""
    calls: list[ModelCall] = field(default_factory=list)
    loads: list[str] = field(default_factory=list)
    started: bool = False
    beats: int = 0
    looks: int = 0
    """At the queues: each is a pass of its loop."""
    has_work: bool = False
    is_ready: bool = False
    last_death: str | None = None
    """Its predecessor's."""
    last_words: str = ""
    """Its fatal error."""
    paces: dict[str, CallPace] = field(default_factory=dict)
    crashes: dict[str, LoadCrashes] = field(default_factory=dict)
    """These two are by revision, and are what its predecessors learnt."""


class CrashReport(NamedTuple):
    why: str
    blame: Blame = Blame.NONE
    """Of the items that the process held."""
    culprit: tuple[str, Blame] | None = None


def assign_blame(notes: ProcessActivity, why: str, hung: ModelCall | None = None) -> CrashReport:
    """An item is blamed only if nothing else can have been the cause: no other item, and no load."""
    calls = [hung] if hung else notes.calls
    if len(calls) == 1 and calls[0].count == 1 and not notes.loads:
        return CrashReport(why, culprit=(calls[0].first_item, Blame.HUNG if hung else Blame.KILLED))
    return CrashReport(why, Blame.SUSPECT)


def activity_after_crash(
    dead: ProcessActivity, process: str, why: str, hung: ModelCall | None, now: float
) -> ProcessActivity:
    """The notes that the next process starts with."""
    paces = {call.revision: call.pace for call in dead.calls}
    if hung and not hung.pace.largest:
        paces[hung.revision] = CallPace(overruns=hung.pace.overruns + 1)
    counts = {id: dead.crashes[id].count if id in dead.crashes else 0 for id in dead.loads}
    crashes = {id: LoadCrashes(count + 1, why, now) for id, count in counts.items()}
    return ProcessActivity(
        process,
        last_death=why,
        paces=dict([*dead.paces.items(), *paces.items()][-REMEMBERED:]),
        crashes=dict([*dead.crashes.items(), *crashes.items()][-REMEMBERED:]),
    )


class HangDetector:
    """Times a process by the supervisor's own ticks, so that a freeze of both counts against no call."""

    def __init__(self, notes: ProcessActivity) -> None:
        self.activity = notes
        self._running: dict[int, float] = {}
        self._silent = self._unheard = self._still = 0.0

    def observe(self, notes: ProcessActivity, seconds: float, *, frozen: bool) -> None:
        before, self.activity = self.activity, notes
        awake = 0 if frozen else seconds
        self._running = {
            each.number: self._running[each.number] + awake if each.number in self._running else 0
            for each in notes.calls
        }
        if frozen:
            wasted = seconds
        elif any(self._running.values()):  # a long call explains everything, and has a limit of its own
            wasted = 0
        else:
            wasted = seconds / LOADING_ALLOWANCE if notes.loads or not notes.started else seconds
        has_beaten, has_looked = notes.beats != before.beats, notes.looks != before.looks
        self._silent = 0 if has_beaten else self._silent + seconds
        self._unheard = 0 if has_beaten else self._unheard + wasted
        self._still = 0 if has_looked or not notes.has_work else self._still + wasted

    def reset_stuck_timers(self) -> None:
        """Redis is away, so neither the heartbeat nor the loop can get on."""
        self._unheard = self._still = 0

    @property
    def stuck_seconds(self) -> float:
        return max(self._unheard, self._still)

    @property
    def is_late(self) -> bool:
        return max(self._silent, self._still) >= LATE_SECONDS

    @property
    def is_busy(self) -> bool:
        return bool(self.activity.calls or self.activity.loads)

    def hung_call(self, *, others_wait: bool) -> ModelCall | None:
        calls = self.activity.calls
        return next(
            (c for c in calls if self._running[c.number] > c.time_limit(others_wait=others_wait)), None
        )
