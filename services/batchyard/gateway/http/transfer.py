"""Decides when a caller is sending a body, or reading an answer, too slowly."""

MIN_BYTES_PER_SECOND = 1024
MAX_PERIODS = 20


class TransferDeadline:
    """A deadline that moves forward while a transfer makes progress.

    The caller gets another `period` each time that it has moved a period's worth of bytes at the minimum
    rate, up to `MAX_PERIODS` periods in all.
    """

    def __init__(self, period: float, now: float, transferred: int = 0) -> None:
        self._period, self._checkpoint, self._latest = period, transferred, now + period * MAX_PERIODS
        self.at = now + period
        """When the caller is dropped, unless it makes progress first."""

    def record_progress(self, transferred: int, now: float) -> None:
        """Record the running total of bytes."""
        if transferred - self._checkpoint >= MIN_BYTES_PER_SECOND * self._period:
            self._checkpoint, self.at = transferred, min(now + self._period, self._latest)
