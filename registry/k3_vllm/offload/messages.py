"""What passes between the scheduler, the workers and the metrics endpoint."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from k3_plugin.cache.keys import Key
from k3_plugin.cache.metrics import Exporter, Sample


class Transfer(NamedTuple):
    """A prefix, and where it lies. Blocks are by cache group; a state group has exactly one."""

    request_id: str
    chain: list[Key]
    page_blocks: dict[int, list[int]]
    state_blocks: dict[int, int]
    first_page: int = 0


@dataclass
class Jobs(KVConnectorMetadata):
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)


class Outcome(NamedTuple):
    request_id: str
    tier: str
    failure: str | None


@dataclass
class Outcomes(KVConnectorWorkerMetadata):
    ranks: list[Outcome]

    def aggregate(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(self.ranks + other.ranks)


class Stats(KVConnectorStats):
    @classmethod
    def of(cls, samples: list[Sample]) -> "Stats | None":
        return cls({"samples": [tuple(sample) for sample in samples]}) if samples else None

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
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._export = Exporter(self._counter_cls, self._histogram_cls, self._labelnames)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        self._export(transfer_stats_data["samples"], self.per_engine_labelvalues[engine_idx])
