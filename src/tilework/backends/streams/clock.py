"""Puts events on one clock, for drivers that tell only the time between two events."""

import threading

from tilework.backends.streams.driver import Driver
from tilework.runtime.adapter import Handle

# The distance comes as a float32 of milliseconds, which this far out is still finer than an event's half microsecond.
PRECISE_MILLISECONDS = 2000.0


class Clock:
    """Times events from an anchor event, which moves forward as time passes.

    The driver must be current for each call.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._stream = driver.create_stream()
        self._anchor, self._spare = driver.create_event(), driver.create_event()
        self._anchor_time = 0
        self._stamp(self._anchor)

    def times(self, start: Handle, end: Handle) -> tuple[int, int]:
        """Return the times of two completed events, in nanoseconds since this clock was made."""
        with self._lock:
            if self._driver.milliseconds(self._anchor, end) > PRECISE_MILLISECONDS:
                self._stamp(self._spare)
                self._anchor_time += self._nanoseconds(self._anchor, self._spare)
                self._anchor, self._spare = self._spare, self._anchor
            started = self._nanoseconds(self._anchor, start)
            if abs(started) < PRECISE_MILLISECONDS * 1e6:
                ended = self._nanoseconds(self._anchor, end)
            else:  # long ago: the place is rough, but the duration need not be
                ended = started + self._nanoseconds(start, end)
            return self._anchor_time + started, self._anchor_time + ended

    def _stamp(self, event: Handle) -> None:
        self._driver.record_event(event, self._stream)
        self._driver.wait(event)

    def _nanoseconds(self, start: Handle, end: Handle) -> int:
        return round(self._driver.milliseconds(start, end) * 1e6)
