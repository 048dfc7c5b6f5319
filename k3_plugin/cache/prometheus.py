"""Publishes the cache's samples as the Prometheus metrics `k3_cache_*`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from k3_plugin.cache.metrics import Sample

METRICS = {
    "hits": ("Restores that finished, by the slowest tier that they read", ("tier",)),
    "misses": ("Requests that could not resume from the cache", ("cause",)),
    "faults": ("Reads, writes and look-ups that failed or were dropped", ("tier", "cause")),
    "bytes": ("Bytes of records moved", ("tier", "direction")),
    "seconds": ("Time to move one record, or one batch to disk", ("tier", "direction")),
}


class Exporter:
    """Declares the metrics with a host's counter and histogram classes, and updates them."""

    def __init__(self, counter: Any, histogram: Any, host_labels: Sequence[str] = ()) -> None:
        timer = partial(histogram, buckets=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30))
        self._metrics = {
            name: (timer if name == "seconds" else counter)(
                name=f"k3_cache_{name}", documentation=text, labelnames=[*host_labels, *labels]
            )
            for name, (text, labels) in METRICS.items()
        }

    def __call__(self, samples: Iterable[Sample], host_values: Sequence[object] = ()) -> None:
        for name, labels, value in samples:
            series = self._metrics[name].labels(*host_values, *labels)
            (series.observe if name == "seconds" else series.inc)(value)
