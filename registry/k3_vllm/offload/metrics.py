"""Carries the cache's metrics from the scheduler to Prometheus."""

from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, start_http_server
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from k3_plugin.cache.api import Export, Exporter
from k3_vllm import logger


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
        kinds = metric_types[Counter], metric_types[Histogram]
        self._export = Exporter(*kinds, labelnames, self.per_engine_labelvalues.values())

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        self._export(transfer_stats_data["samples"], self.per_engine_labelvalues[engine_idx])


def serve_metrics(address: tuple[str, int], vllm_config: Any) -> Export:
    """Serve the metrics on a port of their own, as vLLM's Rust frontend drops a plugin's."""
    parallel, registry = vllm_config.parallel_config, CollectorRegistry()
    kinds = partial(Counter, registry=registry), partial(Histogram, registry=registry)
    labels = [vllm_config.model_config.served_model_name, parallel.data_parallel_index]
    exporter = Exporter(*kinds, ["model_name", "engine"], [labels])
    host, port = address[0], address[1] + (parallel.data_parallel_rank_local or 0)
    try:
        start_http_server(port, host, registry)
        logger.info("The tiered cache's metrics are at http://%s:%d/metrics", host, port)
    except (OSError, OverflowError) as error:
        problem = "The tiered cache's metrics cannot be served at %s:%d: %s. Set K3_CACHE_METRICS."
        logger.warning(problem, host, port, error)
    return partial(exporter, host_values=labels)
