"""The clock of one command, and the limit that the user named for it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator


class Timekeeper:
    """A named limit is kept: whatever still runs when it passes is cut off.

    The one exception is the first measurement of a resumed search. It always runs to its end, so that the same
    command, repeated, cannot be cut off at the same place for ever.
    """

    def __init__(self, started: float, limit: float | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        """`started` is when the user's wait began, on the clock. `limit` is their `time=`, in seconds."""
        self._started = started
        self._clock = clock
        self.limit = limit
        self.announced: float | None = None
        """The seconds that the user was told to expect, if they named no limit."""
        self.owes_progress = False
        """Whether this is a resumed search that has measured nothing yet."""

    def resume(self) -> None:
        self.owes_progress = True

    def note_progress(self) -> None:
        self.owes_progress = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock for a download, whose length no search can choose."""
        began = self._clock()
        yield
        self._started += self._clock() - began

    def elapsed(self) -> float:
        return self._clock() - self._started

    def left(self) -> float:
        """Return the seconds until the named limit, or infinity if there is none."""
        return (self.limit or math.inf) - self.elapsed()

    def has_time_for(self, seconds: float) -> bool:
        return self.owes_progress or self.left() > seconds

    def deadline(self, elapsed: float = math.inf) -> float | None:
        """Return when to cut a measurement off, on the clock: at the limit, or sooner, once `elapsed` have passed."""
        seconds = min(elapsed, self.limit or math.inf)
        if self.owes_progress or math.isinf(seconds):
            return None
        return self._started + seconds
