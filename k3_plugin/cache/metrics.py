"""Counts what the cache does, and says why when it fails."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from logging import Logger
from typing import Any, NamedTuple

_QUIET_SECONDS = 30
_MAX_UNDRAINED = 100_000
_SECONDS_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)

# Each is `k3_cache_<name>`, with its help text and labels.
METRICS = {
    "hits": ("Restores that finished, by the slowest tier that they read", ("tier",)),
    "misses": ("Requests that could not resume from the cache", ("cause",)),
    "faults": ("Reads, writes and look-ups that failed or were dropped", ("tier", "cause")),
    "bytes": ("Bytes of records moved", ("tier", "direction")),
    "seconds": ("Time to move one record, or one batch to disk", ("tier", "direction")),
}


class CacheFault(Exception):
    """A failure that costs a recomputation, and never a wrong answer or the engine."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause

    @property
    def needs_rebuild(self) -> bool:
        """Whether rebuilding the disk tier's index would mend it."""
        return self.cause in ("damaged_index", "gone")


class Sample(NamedTuple):
    metric: str
    labels: tuple[str, ...]
    value: float


class Metrics:
    """Samples go to `export` if there is one, and else wait for `drain`."""

    def __init__(
        self, logger: Logger, export: Callable[[Iterable[Sample]], None] | None = None
    ) -> None:
        self.logger = logger
        self._export = export
        self._samples: deque[Sample] = deque(maxlen=_MAX_UNDRAINED)
        self._last_logged: dict[tuple[str, str], float] = {}
        self._lock = threading.Lock()

    def hit(self, tier: str) -> None:
        self._add(Sample("hits", (tier,), 1))

    def miss(self, cause: str) -> None:
        self._add(Sample("misses", (cause,), 1))

    def moved(self, tier: str, direction: str, size: int, seconds: float) -> None:
        self._add(
            Sample("bytes", (tier, direction), size), Sample("seconds", (tier, direction), seconds)
        )

    def fault(self, tier: str, fault: CacheFault) -> None:
        self._add(Sample("faults", (tier, fault.cause), 1))
        with self._lock:
            now, kind = time.monotonic(), (tier, fault.cause)
            if now - self._last_logged.get(kind, -_QUIET_SECONDS) < _QUIET_SECONDS:
                return
            self._last_logged[kind] = now
        self.logger.warning(
            "k3 cache, %s: %s (%s). Answers are not affected.", tier, fault.cause, fault
        )

    @contextmanager
    def containing(self, tier: str) -> Iterator[None]:
        """Whatever goes wrong inside is counted, and goes no further."""
        try:
            yield
        except CacheFault as fault:
            self.fault(tier, fault)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            self.fault(tier, CacheFault("internal", repr(error)))

    def drain(self) -> list[Sample]:
        with self._lock:
            return [self._samples.popleft() for _ in range(len(self._samples))]

    def _add(self, *samples: Sample) -> None:
        if self._export:
            self._export(samples)
        else:
            self._samples.extend(samples)


class Exporter:
    """Feeds samples to Prometheus, through the host's own metric classes."""

    def __init__(
        self,
        counter: Callable[..., Any],
        histogram: Callable[..., Any],
        host_labels: Iterable[str] = (),
    ) -> None:
        self._metrics: Mapping[str, Any] = {
            name: (histogram if name == "seconds" else counter)(
                name=f"k3_cache_{name}",
                documentation=documentation,
                labelnames=[*host_labels, *labels],
                **({"buckets": _SECONDS_BUCKETS} if name == "seconds" else {}),
            )
            for name, (documentation, labels) in METRICS.items()
        }

    def __call__(self, samples: Iterable[Sample], host_values: Iterable[object] = ()) -> None:
        for name, labels, value in samples:
            series = self._metrics[name].labels(*host_values, *labels)
            (series.observe if name == "seconds" else series.inc)(value)
