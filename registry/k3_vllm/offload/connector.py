"""The class that vLLM loads. Its scheduler and each of its workers make one, and use one half."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.kv_cache_interface import KVCacheConfig

from k3_plugin.errors import K3Error
from k3_plugin.serving.cache_identity import open_cache
from k3_plugin.serving.support import ARCHITECTURES
from k3_vllm import logger
from k3_vllm.offload.blocks import describe_blocks
from k3_vllm.offload.messages import PrometheusMetrics, Stats
from k3_vllm.offload.scheduler import SchedulerSide
from k3_vllm.offload.worker import WorkerSide
from k3_vllm.plan import read_plan


class K3Connector(SchedulerSide, WorkerSide):
    requires_kv_delivery = False  # a save that is lost is only a later miss

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        if (architecture := vllm_config.model_config.architecture) not in ARCHITECTURES:
            raise K3Error(f"K3Connector knows only {', '.join(ARCHITECTURES)}, not {architecture}.")
        super().__init__(vllm_config, role, kv_cache_config)
        page, snapshot = describe_blocks(kv_cache_config, vllm_config.parallel_config)
        self.cache = open_cache(read_plan(vllm_config), page, snapshot, logger)
        if role == KVConnectorRole.SCHEDULER:
            logger.info("The tiered cache is on, in %s", self.cache)

    def shutdown(self) -> None:
        self.cache.close()

    def reset_cache(self) -> None:
        logger.warning("The tiered cache is shared, so it is kept. `k3 cache prune` empties it.")

    def get_kv_connector_stats(self) -> Stats | None:
        samples = self.cache.metrics.drain()
        return Stats({"samples": samples}) if samples else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PrometheusMetrics:
        return PrometheusMetrics(*args, **kwargs)
