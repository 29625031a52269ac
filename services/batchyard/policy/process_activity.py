"""What a stage process records for its supervisor: its calls and loads, and what earlier processes learnt.

The process writes a `ProcessActivity` to its crash state file before each call of a model or processor. The
supervisor reads that file, which survives any kind of death. From it, `watchdog` finds that the process has
hung, and `blame` decides what caused a death.
"""

from collections.abc import Collection

from msgspec import Struct, field
from msgspec.structs import replace

MIN_CALL_LIMIT_SECONDS = 5
"""No call is treated as a hang sooner than this."""
HANG_FACTOR = 4
"""A call may be a hang once it has taken this many times as long as the slowest call before it."""
HALF_LIFE_SECONDS = 600
"""The half-life with which a slow call is forgotten."""
LOAD_DEATHS = 3
"""After this many deaths in a row during a revision's load, its loads back off."""
LOAD_BACKOFF_SECONDS = 30
MAX_LOAD_BACKOFF_SECONDS = 600
CLOSE_STRIKES = 2
"""A `close()` gets this many strikes if it hangs or dies alone, and one if something else was running too."""
FIRST_CALL_STALLS = 2
"""How often a model's first call may keep other models waiting for the whole of its time limit."""
MAX_FIRST_CALL_SECONDS = 3600
"""The limit of a first call stops doubling here, unless the model's timeout is longer."""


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


BASE_PREFIX = "base:"
"""This and a base's id stand for a revision's id in the base's load, and in a call on several fine-tunes."""
LATER_STEP_SUFFIX = "+"
"""A stream's later steps are timed apart from its first, under the revision's id with this added."""


class RecordedCall(Struct, frozen=True, array_like=True):
    """One call of a model's or a processor's code, on `count` items."""

    number: int
    pace_key: str
    """The key of the call's pace: the revision's id, unless `BASE_PREFIX` or `LATER_STEP_SUFFIX` applies."""
    first_item: str
    count: int
    timeout: float
    pace: CallPace
    is_first: bool = False
    """Whether this is the first call since the revision was loaded."""

    @property
    def revision_id(self) -> str:
        return self.pace_key.removesuffix(LATER_STEP_SUFFIX)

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

    def time_limit(self, *, others_wait: bool, blocks_neighbours: bool = False) -> float:
        """Return the seconds after which this call counts as a hang.

        The limit is normally the model's timeout, or twice the slowest call if that is more. If other items
        are waiting, an unusually slow call gets as little as a quarter of the timeout, so that they still
        have time to be replayed. The very first call may be compiling, so it gets the whole timeout, doubled
        for each time that it has been killed. But if it `blocks_neighbours`, and has been killed twice, it
        gets only the quarter.
        """
        largest, overruns = self.pace.largest, self.pace.overruns
        if blocks_neighbours and overruns >= FIRST_CALL_STALLS:
            return max(self.timeout / 4, MIN_CALL_LIMIT_SECONDS)
        slowest = max(self.pace.slowest, self.pace.first * self.is_first)
        longest = max(self.timeout, 2 * slowest, MIN_CALL_LIMIT_SECONDS)
        longest = max(longest, min(longest * 2.0 ** min(overruns, 16), MAX_FIRST_CALL_SECONDS))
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


class LoadInterruptions(Struct, frozen=True, array_like=True):
    """The deaths during one revision's loads at which other revisions were running, and which those were."""

    deaths: int = 0
    revisions: frozenset[str] = frozenset()


class LoadHangs(Struct, frozen=True, array_like=True):
    """The loads of one revision that have hung in a row, and when the next may start."""

    count: int
    why: str
    retry_at: float


class RecentUse(Struct, frozen=True, array_like=True):
    """How long a revision took to load, and when it last ran, on the host's monotonic clock."""

    load_seconds: float
    served_at: float


class ProcessActivity(Struct, tag="notes.1"):
    """What a stage process is doing. The process writes it, and its supervisor reads it."""

    process: str
    shm_domain: str = field(name="place", default="")
    calls: list[RecordedCall] = field(default_factory=list)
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
    interruptions: dict[str, LoadInterruptions] = field(default_factory=dict)
    hung_loads: dict[str, LoadHangs] = field(default_factory=dict)
    culprits: dict[str, float] = field(default_factory=dict)
    """When a call of each revision last caused a death."""
    closes: dict[str, str] = field(default_factory=dict)
    """The revisions whose `close()` is running, each with the name of its model."""
    close_strikes: dict[str, int] = field(default_factory=dict)
    """The evidence against each revision's `close()`, which is skipped at `CLOSE_STRIKES`."""
    working_set: dict[str, RecentUse] = field(default_factory=dict)
    """The revisions that have run lately, which the next process loads at once."""
    crashed_after: float = 0
    """How long the oldest call had run when the last process crashed. It is 0 after any other death."""
    calls_started: int = 0
    starved: list[str] = field(default_factory=list)
    """Up to two revisions whose items have waited for long without being served."""
    has_several_models: bool = False
    is_gil_held: bool = False
    """Whether all threads stood still when the process was killed. The supervisor sets this."""
    restart_reason: str = ""
    """Why the process is about to exit, through no fault of anything that it is running."""

    def forget(self, revisions: Collection[str]) -> None:
        """Drop every record of what these revisions did to earlier processes."""
        records = (self.crashes, self.interruptions, self.hung_loads, self.culprits, self.close_strikes)
        for record in (self.paces, *records):
            for key in [key for key in record if key.removesuffix(LATER_STEP_SUFFIX) in revisions]:
                del record[key]
