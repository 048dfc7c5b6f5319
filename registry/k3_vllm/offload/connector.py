"""vLLM's connector interface, passed on to the half that this process needs."""

import json
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from k3_plugin.errors import K3Error
from k3_plugin.serving.support import ARCHITECTURES
from k3_vllm import logger
from k3_vllm.offload.blocks import Blocks
from k3_vllm.offload.config import open_store
from k3_vllm.offload.messages import Jobs, Outcome, Outcomes, PrometheusMetrics, Stats
from k3_vllm.offload.scheduler import SchedulerSide
from k3_vllm.offload.worker import WorkerSide


class K3Connector(KVConnectorBase_V1, SupportsHMA):
    # A save that is lost is only a later miss.
    requires_kv_delivery = False

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if (architecture := vllm_config.model_config.architecture) not in ARCHITECTURES:
            raise K3Error(f"K3Connector knows only {', '.join(ARCHITECTURES)}, not {architecture}.")
        self.store = open_store(vllm_config)
        self._outcomes: list[Outcome] = []
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerSide(
                self.store, kv_cache_config, _image_settings(vllm_config)
            )
            logger.info("The tiered cache is on, in %s", self.store)

    def shutdown(self) -> None:
        self.store.close()

    def get_kv_connector_stats(self) -> Stats | None:
        return Stats.of(self.store.metrics.drain())

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PrometheusMetrics:
        return PrometheusMetrics(*args, **kwargs)

    # In the scheduler

    def on_new_request(self, request: Request) -> None:
        self._scheduler.track(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        # Always asynchronous: vLLM ignores the failure of any other load.
        tokens = self._scheduler.matched_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Jobs:
        return self._scheduler.take_jobs(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.loads_ended(connector_output)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.forget(request)
        return False, None

    def reset_cache(self) -> None:
        logger.warning("The tiered cache is shared, so it is kept. `k3 cache prune` empties it.")

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self._worker = WorkerSide(
            self.store, Blocks(self._vllm_config, self._kv_cache_config, kv_caches)
        )

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.load(self._get_connector_metadata().loads)

    def wait_for_save(self) -> None:
        self._worker.save(self._get_connector_metadata().saves)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        finished = self._worker.take_finished()
        self._outcomes += finished
        return KVConnectorTransferResults(
            finished_recving={outcome.request_id for outcome in finished},
            failed_recving={outcome.request_id for outcome in finished if outcome.failure},
        )

    def build_connector_worker_meta(self) -> Outcomes | None:
        outcomes, self._outcomes = self._outcomes, []
        return Outcomes(outcomes) if outcomes else None

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load is in."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """All layers are saved together, after the step."""


def _image_settings(vllm_config: VllmConfig) -> bytes:
    model = vllm_config.model_config
    processor = model.multimodal_config and model.multimodal_config.mm_processor_kwargs
    settings = [
        model.hf_config.to_dict().get("vision_config"),
        model.hf_image_processor_config,
        processor,
    ]
    return json.dumps(settings, sort_keys=True, default=str).encode()
