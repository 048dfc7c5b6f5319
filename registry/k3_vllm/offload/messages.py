"""What passes between the scheduler, the workers and the metrics endpoint."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prometheus_client import Counter, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from k3_plugin.cache.api import Exporter, Fault, Key, TierLabel


class Transfer(NamedTuple):
    """A prefix to load or save, and the blocks that hold it in each of vLLM's cache groups."""

    request_id: str
    chain: list[Key]
    page_blocks: dict[int, list[int]]
    state_blocks: dict[int, int]  # empty if no snapshot is to be saved
    first_page: int = 0


@dataclass
class Jobs(KVConnectorMetadata):
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)


class Outcome(NamedTuple):
    request_id: str
    tier: TierLabel
    failure: Fault | None


@dataclass
class Outcomes(KVConnectorWorkerMetadata):
    ranks: list[Outcome]

    def aggregate(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(self.ranks + other.ranks)


class Stats(KVConnectorStats):
    @property
    def samples(self) -> list[Any]:
        return self.data.setdefault("samples", [])

    def reset(self) -> None:
        self.samples.clear()

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats({"samples": self.samples + other.samples})

    def reduce(self) -> dict[str, int | float]:
        totals: dict[str, int | float] = {}
        for metric, labels, value in self.samples:
            if metric != "seconds":
                name = "_".join([metric, *labels])
                totals[name] = totals.get(name, 0) + value
        return totals

    def is_empty(self) -> bool:
        return not self.samples


class PrometheusMetrics(KVConnectorPromMetrics):
    def __init__(self, vllm_config: Any, metric_types: Any, labelnames: Any, *rest: Any) -> None:
        super().__init__(vllm_config, metric_types, labelnames, *rest)
        self._export = Exporter(metric_types[Counter], metric_types[Histogram], labelnames)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        self._export(transfer_stats_data["samples"], self.per_engine_labelvalues[engine_idx])
