"""The class that vLLM loads. Its scheduler and each of its workers make one, and use one half."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.kv_cache_interface import KVCacheConfig

from k3_plugin.errors import K3Error
from k3_plugin.serving.support import ARCHITECTURES
from k3_vllm import logger
from k3_vllm.offload.metrics import PrometheusMetrics, Stats
from k3_vllm.offload.scheduler import SchedulerSide
from k3_vllm.offload.worker import WorkerSide


class K3Connector(SchedulerSide, WorkerSide):
    requires_kv_delivery = False  # a save that is lost is only a later miss
    supports_transfer_polling = True  # or a connector beside this one would lose it too

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        if (architecture := vllm_config.model_config.architecture) not in ARCHITECTURES:
            raise K3Error(f"K3Connector knows only {', '.join(ARCHITECTURES)}, not {architecture}.")
        super().__init__(vllm_config, role, kv_cache_config)

    def shutdown(self) -> None:
        if hasattr(self, "cache"):  # it opens once the workers have their tensors
            self.cache.close()

    def reset_cache(self) -> None:
        logger.warning("The tiered cache is shared, so it is kept. `k3 cache prune` empties it.")

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PrometheusMetrics:
        return PrometheusMetrics(*args, **kwargs)
