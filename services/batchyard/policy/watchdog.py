"""The rules by which a supervisor finds that its stage process has hung. `blame` decides what caused a death.

A *hang* is one call that takes too long. A process is *stuck* when its heartbeat or its scheduling loop stops
outside any call. It is *frozen* while a signal has stopped it.
"""

from collections.abc import Collection

from batchyard.policy.process_activity import (
    HANG_FACTOR,
    MIN_CALL_LIMIT_SECONDS,
    ProcessActivity,
    RecordedCall,
)

LATE_SECONDS = 2
"""A heartbeat that is this late has been kept from running, so the supervisor steps in."""
LOADING_FACTOR = 10
"""A process may pause this many times as long while it starts or loads a model, which can hold the GIL."""
GIL_SHARE_OF_LOAD_LIMIT = 1 / 5
"""In a pool of several models, a load may hold the GIL without a break for this share of its limit."""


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
        self._since_loop_pass = self._since_call_start = 0.0
        self.gil_seconds = 0.0
        """How long every thread of a process that is awake has stood still, as when the GIL is held."""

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
            stuck = (
                seconds / LOADING_FACTOR if self._is_loading_or_closing or not activity.started else seconds
            )
        has_heartbeat, has_loop_pass = (
            activity.heartbeats != before.heartbeats,
            activity.loop_passes != before.loop_passes,
        )
        self._since_heartbeat = 0 if has_heartbeat else self._since_heartbeat + seconds
        has_moved_on = (activity.calls, activity.loads, activity.closes) != (
            before.calls,
            before.loads,
            before.closes,
        )
        self.gil_seconds = 0 if has_heartbeat or has_moved_on else self.gil_seconds + awake
        self._since_loop_pass = 0 if has_loop_pass else self._since_loop_pass + awake
        has_new_call = activity.calls_started != before.calls_started
        self._since_call_start = 0 if has_new_call else self._since_call_start + awake
        self._heartbeat_stuck = 0 if has_heartbeat else self._heartbeat_stuck + stuck
        self._loop_stuck = 0 if has_loop_pass or not activity.has_work else self._loop_stuck + stuck

    def reset_stuck_timers(self) -> None:
        """Forget the time spent stuck. Call it while Redis is away, which stops both heartbeat and loop."""
        self._heartbeat_stuck = self._loop_stuck = self.gil_seconds = 0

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
        return bool(self.activity.calls or self._is_loading_or_closing)

    @property
    def longest_call_seconds(self) -> float:
        return max(self._call_seconds.values(), default=0)

    def slow_revisions(self) -> set[str]:
        """Return the revisions that have held up the process for so long that they could count as hung."""
        slow = {c.revision_id for c in self.activity.calls if self._seconds_of(c) > MIN_CALL_LIMIT_SECONDS}
        return slow | set(self.activity.loads if self.gil_seconds > MIN_CALL_LIMIT_SECONDS else ())

    def hung_call(self, *, others_wait: bool, deleted: Collection[str] = ()) -> RecordedCall | None:
        """Return a call that has exceeded its time limit, if there is one."""
        calls = self.activity.calls
        return next((c for c in calls if self._seconds_of(c) > self.limit_of(c, others_wait, deleted)), None)

    def limit_of(self, call: RecordedCall, others_wait: bool, deleted: Collection[str] = ()) -> float:
        """Return a call's time limit, given whether the process has other items and which models are gone.

        Other items do not count as waiting for a call if they are being run beside it. The call of a deleted
        model gets no more than its usual pace explains.
        """
        activity, is_loop_blocked = self.activity, self._since_loop_pass >= LATE_SECONDS
        others_run = len(activity.calls) > 1 or self._since_call_start < LATE_SECONDS
        is_in_the_way = call.count > 1 or is_loop_blocked or bool(activity.starved) or not others_run
        starves_others = is_loop_blocked or any(id != call.revision_id for id in activity.starved)
        limit = call.time_limit(
            others_wait=others_wait and is_in_the_way,
            blocks_neighbours=others_wait and starves_others and activity.has_several_models,
        )
        if others_wait and call.revision_id in deleted:
            return min(limit, max(HANG_FACTOR * call.pace.slowest, MIN_CALL_LIMIT_SECONDS))
        return limit

    def is_close_hung(self, limit: float) -> bool:
        """Return whether a `close()` has held the GIL for too long, with no call or load as the cause."""
        is_closing = bool(self.activity.closes) and not self.activity.calls and not self.activity.loads
        return is_closing and self.gil_seconds > max(limit, MIN_CALL_LIMIT_SECONDS)

    def is_load_hung(self, limit: float, deleted: Collection[str] = ()) -> bool:
        """Return whether a load has stopped other models for too long, with no call to explain the pause."""
        activity = self.activity
        if not activity.loads or activity.calls or self.gil_seconds <= MIN_CALL_LIMIT_SECONDS:
            return False
        is_overdue = activity.has_several_models and self.gil_seconds > limit * GIL_SHARE_OF_LOAD_LIMIT
        return is_overdue or all(id in deleted for id in activity.loads)

    @property
    def _is_loading_or_closing(self) -> bool:
        return bool(self.activity.loads or self.activity.closes)

    def _seconds_of(self, call: RecordedCall) -> float:
        return self._call_seconds.get(call.number, 0)
