"""Turns a GPU's timestamp counter into nanoseconds that only go forward. On some GPUs it wraps every hour."""


class Clock:
    """Unwraps the readings of a counter that has `bits` bits."""

    def __init__(self, ticks_per_second: int, bits: int) -> None:
        self._rate, self._period = ticks_per_second, 1 << bits
        self._latest: tuple[int, int] | None = None  # the host's time of a submit, and the ticks at its start

    def times(self, submitted_ns: int, start: int, end: int) -> tuple[int, int]:
        """Convert a run's two readings to nanoseconds.

        The host's clock at submission tells how many times the counter has wrapped since it was last read.
        """
        host_ns, ticks = self._latest or (submitted_ns, start % self._period)
        expected = ticks + (submitted_ns - host_ns) * self._rate // 10**9
        start = expected + (start - expected + self._period // 2) % self._period - self._period // 2
        end = start + (end - start) % self._period
        self._latest = submitted_ns, start
        return start * 10**9 // self._rate, end * 10**9 // self._rate
