"""Counts tokens, hits, misses, faults and bytes, and warns of each fault."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from logging import Logger

from k3_plugin.cache.faults import CacheError, Fault, Miss, Source, TierLabel

_QUIET_SECONDS = 30
_MAX_UNDRAINED = 100_000

Sample = tuple[str, tuple[str, ...], float]  # a metric's name, its labels' values, and an amount
Export = Callable[[Iterable[Sample]], None]


class Metrics:
    """Passes samples to `export`, or keeps them for `drain` if there is none."""

    def __init__(self, logger: Logger, export: Export | None = None) -> None:
        self.logger = logger
        self._samples: deque[Sample] = deque(maxlen=_MAX_UNDRAINED)
        self._export = export or self._samples.extend
        self._quiet_until: dict[tuple[TierLabel, Fault], float] = {}
        self._lock = threading.Lock()

    def prompt(
        self, tokens: int, cached: int, restored: int = 0, tier: TierLabel | None = None
    ) -> None:
        """Count a prompt that skipped `cached` tokens, of which `restored` came from `tier`."""
        restored = min(restored, cached) if tier else 0
        counts = {Source.HOST: cached - restored, Source.COMPUTED: tokens - cached}
        if tier:
            counts[Source(tier)] = restored
        self._export([("tokens", (source,), count) for source, count in counts.items() if count])

    def hit(self, tier: TierLabel) -> None:
        self._export([("hits", (tier,), 1)])

    def miss(self, cause: Miss | Fault) -> None:
        self._export([("misses", (cause,), 1)])

    def moved(self, tier: TierLabel, direction: str, size: int, started: float) -> None:
        """Count bytes read or written since `started`, a `time.perf_counter()`."""
        labels, seconds = (tier, direction), time.perf_counter() - started
        self._export([("bytes", labels, size), ("seconds", labels, seconds)])

    def fault(self, tier: TierLabel, error: CacheError) -> None:
        labels, now = (tier, error.fault), time.monotonic()
        with self._lock:
            if due := now >= self._quiet_until.get(labels, now):
                self._quiet_until[labels] = now + _QUIET_SECONDS
        if due:
            self.logger.warning("k3 cache, %s: %s (%s). Answers are not affected.", *labels, error)
        self._export([("faults", labels, 1)])

    @contextmanager
    def catching(self, tier: TierLabel) -> Iterator[None]:
        """Count any exception in the block as a fault, and swallow it."""
        try:
            yield
        except CacheError as error:
            self.fault(tier, error)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            self.fault(tier, CacheError(Fault.INTERNAL, repr(error)))

    def drain(self) -> list[Sample]:
        with self._lock:
            return [self._samples.popleft() for _ in range(len(self._samples))]
