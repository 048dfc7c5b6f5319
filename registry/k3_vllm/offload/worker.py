"""The connector's half in each worker. It runs the loads and saves that the scheduler asks for."""

from collections import defaultdict, deque
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
)

from k3_plugin.cache.api import PageViews, Restore, TieredCache, Views
from k3_vllm import compat, logger
from k3_vllm.offload.blocks import Blocks
from k3_vllm.offload.messages import Jobs, Outcome, Outcomes, Transfer

# Each holds a few records in flight, so this bounds the memory of a burst.
_MAX_RESTORES = 4


class WorkerSide(KVConnectorBase_V1):
    cache: TieredCache

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._groups = kv_cache_config.kv_cache_groups
        self._modules = vllm_config.compilation_config.static_forward_context
        self._waiting: deque[Transfer] = deque()
        self._running: dict[str, Restore] = {}
        self._outcomes: list[Outcome] = []

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        blocks = self._blocks = Blocks(self._groups, self._modules, kv_caches, self.cache.layout)
        # Block 0 serves as the sample.
        page, snapshot = blocks.page(defaultdict(lambda: [0]), 0), blocks.snapshot(defaultdict(int))
        ranks = get_tp_group()
        self.cache.attach(blocks.layers, ranks.rank_in_group, ranks.world_size, page, snapshot)
        compat.before_weight_reload(self._stop_caching)

    def bind_connector_metadata(self, connector_metadata: Jobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._this_step = connector_metadata

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for job in self._this_step.loads:
            with torch.inference_mode():
                self._blocks.zero_after(job.page_blocks, len(job.chain))
            self._waiting.append(job)
        while self._waiting and len(self._running) < _MAX_RESTORES:
            job = self._waiting.popleft()
            self._running[job.request_id] = self.cache.restore(job.chain, *self._views(job))

    def wait_for_save(self) -> None:
        for job in self._this_step.saves:
            self.cache.save(job.chain, *self._views(job))

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended = {id_: restore for id_, restore in self._running.items() if restore.done()}
        for request_id, restore in ended.items():
            del self._running[request_id]
            self._outcomes.append(Outcome(request_id, restore.slowest_tier, restore.failure))
        failed = {request_id for request_id, restore in ended.items() if restore.failure}
        return KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def build_connector_worker_meta(self) -> Outcomes | None:
        outcomes, self._outcomes = self._outcomes, []
        return Outcomes(outcomes) if outcomes else None

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing, since a request runs only once its whole load is in."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since all layers are saved together after the step."""

    def _views(self, job: Transfer) -> tuple[PageViews, Views | None]:
        pages = PageViews(partial(self._blocks.page, job.page_blocks), job.first_page)
        return pages, self._blocks.snapshot(job.state_blocks) if job.state_blocks else None

    def _stop_caching(self) -> None:
        logger.warning("The weights are being updated, so the tiered cache is off until a restart")
        self.cache.weights_changed.set()
