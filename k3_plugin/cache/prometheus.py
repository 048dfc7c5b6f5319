"""Publishes the cache's samples as the Prometheus metrics `k3_cache_*`."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

from k3_plugin.cache.faults import Fault, Miss, Source, TierLabel
from k3_plugin.cache.metrics import Sample

_TIERS = (TierLabel.RAM, TierLabel.DISK, TierLabel.REMOTE)
_MOVES: dict[str, Sequence[str]] = {"tier": _TIERS, "direction": ("read", "write")}
# Each metric's description, and the values of each of its labels.
METRICS: dict[str, tuple[str, dict[str, Sequence[str]]]] = {
    "tokens": ("Prompt tokens, by where they came from", {"source": [*Source]}),
    "hits": ("Restores that finished, by the slowest tier that they read", {"tier": _TIERS}),
    "misses": ("Requests that could not resume from the cache", {"cause": [*Miss, *Fault]}),
    "faults": (
        "Reads, writes and look-ups that failed or were dropped",
        {"tier": [*TierLabel], "cause": [*Fault]},
    ),
    "bytes": ("Bytes of records moved", _MOVES),
    "seconds": ("Time to move one record, or one batch", _MOVES),
}


class Exporter:
    """Declares the metrics with a host's counter and histogram classes, and updates them.

    Every series starts at zero, or Prometheus would not see its first rise. `engines` has the
    values of the host's own labels, for each of its engines.
    """

    def __init__(
        self,
        counter: Any,
        histogram: Any,
        host_labels: Sequence[str] = (),
        engines: Iterable[Sequence[object]] = (),
    ) -> None:
        timer = partial(histogram, buckets=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30))
        self._metrics = {
            name: (timer if name == "seconds" else counter)(
                name=f"k3_cache_{name}", documentation=text, labelnames=[*host_labels, *labels]
            )
            for name, (text, labels) in METRICS.items()
        }
        for host_values in engines if host_labels else [()]:
            for name, (_, labels) in METRICS.items():
                for values in product(*labels.values()):
                    self._metrics[name].labels(*host_values, *values)

    def __call__(self, samples: Iterable[Sample], host_values: Sequence[object] = ()) -> None:
        for name, labels, value in samples:
            series = self._metrics[name].labels(*host_values, *labels)
            (series.observe if name == "seconds" else series.inc)(value)
