"""Sharing a CPU between masks and learning: learning gets the gaps, and at least a set share of the time."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from usp_ros.errors import Interrupted

# Time that learning had beyond its share counts, up to this many frames' worth, so masks go first in a slow spell.
_LEAD_FRAMES = 3


class Budget:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._predicting = False
        self._interrupted = False
        self._owed = 0.0  # seconds, as of _since; below zero, learning has had more than its share
        self._since = clock()

    def owed(self) -> float:
        """How long the next frame should wait, so that a running step gets its share."""
        return max(0.0, self._owed - (self._clock() - self._since))

    @contextmanager
    def masks_first(self, learning_share: float) -> Iterator[None]:
        """Learning stands still during this block, and is owed time for it."""
        started = self._clock()
        self._set_predicting(True)
        try:
            yield
        finally:
            gap, self._since = started - self._since, self._clock()
            taken = self._since - started
            before = min(0.0, max(self._owed - gap, -_LEAD_FRAMES * taken))
            self._owed = before + taken * learning_share / (1 - learning_share)
            self._set_predicting(False)

    def pause(self) -> None:
        """Called by the learner between blocks of the network."""
        with self._changed:
            self._changed.wait_for(lambda: self._interrupted or not self._predicting)
            if self._interrupted:
                raise Interrupted

    def interrupt(self, interrupted: bool = True) -> None:
        with self._changed:
            self._interrupted = interrupted
            self._changed.notify_all()

    def _set_predicting(self, predicting: bool) -> None:
        with self._changed:
            self._predicting = predicting
            self._changed.notify_all()
