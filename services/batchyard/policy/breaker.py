"""The circuit breaker, which refuses the requests of a model that keeps crashing or hanging its process.

Each death during a call is a *strike* against the call's revision, and is worth one or two points. A breaker
opens when the strikes in one stage reach `POINTS_TO_OPEN`. A single bad item can earn only three points: one
for crashing a batch and two by itself, or two for hanging a batch and one by itself. Crashes with pauses
between them do less harm to the neighbours, so they must reach `POINTS_TO_OPEN_SLOWLY`.

A kill from outside, or a crash of a neighbour's load, looks like the call's own crash. So a strike that is
not certain is withdrawn when its item is answered after all. It is *confirmed* when its item is at a second
death, or ends without an answer. Confirming every strike could take many restarts, so two pending points may
stand in for the last two confirmed ones. Pending points never open a breaker alone, nor does a single kill.

After its back-off, an open breaker admits one request as a *trial*. If that is answered, the breaker closes
but stays on *probation*, during which one confirmed strike opens it again. Each reopening doubles the
back-off.

A function that returns the revision's next `CrashRecord` has no further effect if it is applied again, so a
gateway may repeat a write whose result it does not know.
"""

import enum
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from batchyard.messages import Breaker, CrashRecord, FatalCall, Stage, Strike
from batchyard.policy.process_activity import BASE_PREFIX, ProcessActivity, RecordedCall

POINTS_TO_OPEN, POINTS_TO_OPEN_SLOWLY = 4, 6
PAUSE_SECONDS = 30
"""A longer time between two crashes is a pause."""
PENDING_POINTS = 2
MAX_POINTS_PER_INPUT = 2
KEYS_TO_OPEN_FOR_ALL = 3
"""When this many keys send bad items, the fault is the model's."""
QUIET_SECONDS = 120
"""Strikes are forgotten after this long without another. It must cover a restart and the reloads."""
MAX_STRIKES = 32
BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 60, 600
"""A failed trial makes every neighbour reload. If that takes 3 s, they lose 5% of their time, then less."""
PROBATION_SECONDS = 60
"""This is short, or a model that gets a bad item every few minutes would be cut off for most of the time."""
ABANDONED_TRIAL_SECONDS = 2
IDLE_SECONDS = 600
"""An open breaker is forgotten if no request comes for this long after its back-off."""
TRIAL_GRACE_SECONDS = 5
"""How long a trial outlasts its request's deadline, if its gateway dies before it reports the result."""


class TrialResult(enum.Enum):
    """How a trial request ended. A death during its call is a strike, which `record_strike` handles."""

    ANSWERED = enum.auto()
    HARMLESS = enum.auto()
    """It ended without testing the model, as an invalid input does. Another trial may begin at once."""
    ABANDONED = enum.auto()
    """It ended with items unanswered, which may yet hang. The wait is short, and doubles if this recurs."""
    LOST = enum.auto()
    """Its process died, perhaps with no strike against it. The next trial waits for the same back-off."""


def fatal_call(
    stage: Stage, activity: ProcessActivity, why: str, hung: RecordedCall | None, *, crashed: bool
) -> FatalCall | None:
    """Return the call that a death counts against, or None unless exactly one revision was running.

    `crashed` says that the process ended by a fault or by its own choice, which a kill from outside is not.
    While the GIL is held, the call that ran out of time need not be the one that hangs.
    """
    is_proven_hang = hung is not None and not activity.is_gil_held
    calls = [hung] if hung and is_proven_hang else activity.calls
    revisions = {each.revision_id for each in calls}
    if len(revisions) != 1 or calls[0].pace_key.startswith(BASE_PREFIX):
        return None
    is_batch = sum(each.count for each in calls) > 1
    is_certain = is_proven_hang or (
        (crashed or hung is not None) and not activity.loads and not activity.closes
    )
    return FatalCall(calls[0].first_item, revisions.pop(), stage, why, is_batch, hung is not None, is_certain)


def points_for(call: FatalCall, *, is_quarantined: bool) -> int:
    """Return a death's points. A quarantined item may be the one that has already hung its batch."""
    return 2 if call.is_hang and not is_quarantined else 1


def blocking(record: CrashRecord, key: str, now: float) -> list[Breaker]:
    """Return the open breakers that apply to a key. The one with the longest wait comes first."""
    found = [each for each in record.open_breakers(now) if each.key in ("", key)]
    return sorted(found, key=lambda each: -each.shown_at(now).retry_after)


def is_trial_due(breakers: Iterable[Breaker], now: float) -> bool:
    return all(now >= max(each.retry_at, each.trial_ends_at) for each in breakers)


def record_strike(
    record: CrashRecord, now: float, *, strike: Strike, is_trial: bool, timeout: float
) -> CrashRecord:
    """Count a death. `timeout` is the model's. An abandoned trial may fail after a later one has begun."""
    record = _without_expired(record, now)
    if is_trial and (failed := [each for each in blocking(record, strike.key, now) if each.trial]):
        return _with_breakers(record, [_opened(each.key, strike.call, each, now) for each in failed])
    if blocking(record, strike.key, now) or any(each.call == strike.call for each in record.strikes):
        return record
    strikes = [*record.strikes, replace(strike, recorded_at=now)][-MAX_STRIKES:]
    if not strike.call.is_batch and any(_same_input(each, strike) for each in record.strikes):
        strikes = [replace(s, is_confirmed=True) if _same_input(s, strike) else s for s in strikes]
    # The next hang cannot be seen until it too has run for its time limit.
    expire_at = max(record.strikes_expire_at, now + QUIET_SECONDS + 2 * timeout * strike.call.is_hang)
    return _open_if_due(replace(record, strikes=tuple(strikes), strikes_expire_at=expire_at), now)


def settle_input(record: CrashRecord, now: float, *, input: str, is_answered: bool) -> CrashRecord:
    """Withdraw or confirm the strikes of an item whose request has ended."""
    record = _without_expired(record, now)
    if is_answered:
        return replace(
            record, strikes=tuple(s for s in record.strikes if s.input != input or s.call.is_certain)
        )
    strikes = tuple(replace(s, is_confirmed=True) if s.input == input else s for s in record.strikes)
    return _open_if_due(replace(record, strikes=strikes), now)


def begin_trial(record: CrashRecord, key: str, trial: str, timeout: float, now: float) -> CrashRecord:
    """Make a request the trial of the breakers that block its key, if one is due."""
    if not is_trial_due(breakers := blocking(record, key, now), now):
        return record
    ends_at = now + timeout + TRIAL_GRACE_SECONDS
    return _with_breakers(
        record,
        [replace(b, trial=trial, trial_ends_at=ends_at, expires_at=ends_at + IDLE_SECONDS) for b in breakers],
    )


def end_trial(record: CrashRecord, trial: str, result: TrialResult, now: float) -> CrashRecord:
    def ended(breaker: Breaker) -> Breaker:
        if result is TrialResult.ANSWERED:
            return replace(breaker, is_open=False, trial="", expires_at=now + PROBATION_SECONDS)
        if result is TrialResult.HARMLESS:
            return breaker
        wait = breaker.backoff
        if result is TrialResult.ABANDONED:
            wait = min(wait, ABANDONED_TRIAL_SECONDS * 2**breaker.abandoned_trials)
            breaker = replace(breaker, abandoned_trials=breaker.abandoned_trials + (wait < breaker.backoff))
        return replace(breaker, retry_at=now + wait, expires_at=now + wait + IDLE_SECONDS)

    tried = [each for each in record.breakers if each.trial == trial and each.trial_ends_at]
    return _with_breakers(record, [replace(ended(each), trial_ends_at=0) for each in tried])


def _open_if_due(record: CrashRecord, now: float) -> CrashRecord:
    on_probation = {each.key: each for each in record.breakers if not each.is_open}
    for strike in record.strikes:
        if strike.is_confirmed and (earlier := on_probation.get(strike.key) or on_probation.get("")):
            return _open(record, [strike], earlier, now)
    for stage in dict.fromkeys(each.call.stage for each in record.strikes):
        strikes = [each for each in record.strikes if each.call.stage is stage]
        if _reach(burst := _since_last_pause(strikes), POINTS_TO_OPEN):
            return _open(record, burst, None, now)
        if _reach(strikes, POINTS_TO_OPEN_SLOWLY):
            return _open(record, strikes, None, now)
    return record


def _reach(strikes: Sequence[Strike], points: int) -> bool:
    confirmed = _points(each for each in strikes if each.is_confirmed)
    return confirmed + PENDING_POINTS * (_points(strikes) - confirmed >= PENDING_POINTS) >= points


def _since_last_pause(strikes: Sequence[Strike]) -> Sequence[Strike]:
    """Return the latest run of strikes. The time before a hang is no pause, since the hang has filled it."""
    for index in range(len(strikes) - 1, 0, -1):
        earlier, later = strikes[index - 1], strikes[index]
        if later.recorded_at - earlier.recorded_at > PAUSE_SECONDS and not later.call.is_hang:
            return strikes[index:]
    return strikes


def _open(record: CrashRecord, strikes: Sequence[Strike], earlier: Breaker | None, now: float) -> CrashRecord:
    """Open a breaker because of these strikes, and forget the strikes that it accounts for."""
    key = _guilty_key(strikes, {each.key for each in record.open_breakers(now)})
    earlier = earlier or next((each for each in record.breakers if each.key == key), None)
    rest = tuple(s for s in record.strikes if key not in ("", s.key) and not s.call.is_batch)
    call = next((each.call for each in reversed(strikes) if each.key == key), strikes[-1].call)
    return _with_breakers(replace(record, strikes=rest), [_opened(key, call, earlier, now)])


def _guilty_key(strikes: Sequence[Strike], cut_off: set[str]) -> str:
    """Return the key to cut off, or "" for all callers. A batch may hold the items of any number of keys."""
    alone = [each for each in strikes if not each.call.is_batch]
    keys = list(dict.fromkeys(each.key for each in reversed(alone or strikes)))
    if len(cut_off.union(keys)) >= KEYS_TO_OPEN_FOR_ALL or (not alone and len(keys) > 1):
        return ""
    # A tie goes to the key of the latest strike, since the other may have stopped.
    return max(keys, key=lambda key: _points(s for s in alone if s.key == key and s.is_confirmed))


def _points(strikes: Iterable[Strike]) -> int:
    by_input = Counter[str]()
    for each in strikes:
        by_input[f"batch {each.call.item}" if each.call.is_batch else each.input] += each.points
    return sum(min(points, MAX_POINTS_PER_INPUT) for points in by_input.values())


def _same_input(one: Strike, other: Strike) -> bool:
    return one.input == other.input and not one.call.is_batch


def _opened(key: str, call: FatalCall, earlier: Breaker | None, now: float) -> Breaker:
    backoff = min(2 * earlier.backoff, MAX_BACKOFF_SECONDS) if earlier else BACKOFF_SECONDS
    cause = f"{'hanging' if call.is_hang else 'crashing'} a process: {call.why}"
    return Breaker(key, cause, backoff, now + backoff, now + backoff + IDLE_SECONDS)


def _with_breakers(record: CrashRecord, changed: Sequence[Breaker]) -> CrashRecord:
    by_key = {each.key: each for each in (*record.breakers, *changed)}
    return replace(record, breakers=tuple(by_key.values()))


def _without_expired(record: CrashRecord, now: float) -> CrashRecord:
    strikes = record.strikes if now < record.strikes_expire_at else ()
    return replace(record, strikes=strikes, breakers=tuple(b for b in record.breakers if now < b.expires_at))
