"""A bounded queue of jobs that one background thread runs in order."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.metrics import Metrics

_MAX_JOBS = 4096


class WorkQueue:
    """Runs jobs on a daemon thread, so that a stalled tier cannot keep the process alive."""

    def __init__(self, tier: TierLabel, metrics: Metrics) -> None:
        self._tier, self._metrics = tier, metrics
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._changed = threading.Condition()
        self.held_bytes = 0

    def submit(self, job: Callable[[], None], size: int = 0) -> bool:
        with self._changed:
            if len(self._jobs) >= _MAX_JOBS:
                self._metrics.fault(self._tier, CacheError(Fault.QUEUE_FULL, "a write was dropped"))
                return False
            if not self._jobs:  # first, so that a failure to start leaves no job unattended
                name = f"k3-cache-{self._tier}"
                threading.Thread(target=self._work, name=name, daemon=True).start()
            self._jobs.append((job, size))
            self.held_bytes += size
            return True

    def note_progress(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait(self, patience: float, deadline: float = math.inf) -> bool:
        """Wait until no job is left, and return whether that came.

        It gives up after `patience` seconds without progress, or at a `time.monotonic()` deadline.
        """
        with self._changed:
            while self._jobs:
                seconds = min(patience, deadline - time.monotonic())
                if seconds <= 0 or not self._changed.wait(seconds):
                    return False
            return True

    def drop_waiting(self) -> None:
        """Drop each job that has not started."""
        with self._changed:
            while len(self._jobs) > 1:
                self.held_bytes -= self._jobs.pop()[1]

    def _work(self) -> None:
        while True:
            with self._changed:
                job, size = self._jobs[0]
            with self._metrics.catching(self._tier):
                job()
            with self._changed:
                self._jobs.popleft()
                self.held_bytes -= size
                self._changed.notify_all()
                if not self._jobs:
                    return
