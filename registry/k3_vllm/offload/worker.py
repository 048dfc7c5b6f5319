"""The connector's half in each worker. It runs the loads and saves that the scheduler asks for."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from vllm.distributed import get_dcp_group, get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
)
from vllm.platforms import current_platform

from k3_plugin.cache.api import PAGE_TOKENS, Identity, Layout, TieredCache
from k3_plugin.serving.cache_identity import DraftModel, cache_config, describe_host, open_described
from k3_plugin.serving.plan import Plan
from k3_vllm import compat, logger, replies
from k3_vllm.offload import transfers
from k3_vllm.offload.blocks import Blocks, Contents
from k3_vllm.offload.messages import Greeting, Jobs, Outcome, Report, Transfer, this_machine
from k3_vllm.offload.pools import Share
from k3_vllm.plan import loaded_model, read_plan

# Each holds a few records in flight, so this bounds the memory of a burst.
_MAX_RESTORES = 4


class WorkerSide(KVConnectorBase_V1):
    cache: TieredCache

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config, self._caches = vllm_config, kv_cache_config
        self._waiting: deque[Transfer] = deque()
        self._running: dict[str, transfers.Load] = {}
        self._outcomes: list[Outcome] = []
        self._saves_read: torch.cuda.Event | None = None

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, plan, tensor = self._config, read_plan(self._config), get_tp_group()
        model, context = cache_config(plan.model.raw_config, plan.ours), get_dcp_group()
        run = config.parallel_config.cp_kv_cache_interleave_size
        share = Share(context.rank_in_group, context.world_size, run)
        blocks = Blocks(config, self._caches.kv_cache_groups, kv_caches, model, share)

        machine = this_machine(config)
        machines, contents = zip(*_from_all_ranks((machine, blocks.contents)), strict=True)
        if len(set(machines)) > plan.host.machines:  # Ray does not say where it will put ranks
            plan = replace(plan, host=replace(plan.host, ranks_here=machines.count(machine)))
        identity, layout = self._describe(plan, contents)
        self.cache = open_described(plan, identity, layout, logger)
        self.cache.attach(blocks.layers, tensor.rank_in_group, tensor.world_size, *blocks.samples())
        self._blocks, self._greeting = blocks, Greeting(identity, layout, machine, self.cache.held)
        compat.before_weight_reload(self._stop_caching)
        replies.stop_on_boundaries(config, self._caches.cache_hit_alignment_tokens)

    def get_handshake_metadata(self) -> Greeting:
        return self._greeting

    def bind_connector_metadata(self, connector_metadata: Jobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._this_step = connector_metadata
        if self._saves_read:
            self._saves_read.synchronize()
            self._saves_read = None

    @torch.inference_mode()
    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for job in self._this_step.loads:
            tokens = range(job.first_page * PAGE_TOKENS, len(job.chain) * PAGE_TOKENS)
            self._blocks.zero_unrestored(job.page_blocks, tokens)
            self._waiting.append(job)
        while self._waiting and len(self._running) < _MAX_RESTORES:
            job = self._waiting.popleft()
            self._running[job.request_id] = transfers.Load(self.cache, self._blocks, job)

    def wait_for_save(self) -> None:
        for job in self._this_step.saves:
            with torch.inference_mode():
                transfers.save(self.cache, self._blocks, job)
        # Another connector's RDMA does not wait for the GPU, and the next step may start one.
        on_gpu = current_platform.is_cuda_alike()
        if self._this_step.saves and on_gpu and get_kv_transfer_group() is not self:
            self._saves_read = torch.cuda.current_stream().record_event()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended = [outcome for load in self._running.values() if (outcome := load.poll())]
        for outcome in ended:
            del self._running[outcome.request_id]
        self._outcomes += ended
        return KVConnectorTransferResults(
            finished_recving={outcome.request_id for outcome in ended},
            failed_recving={outcome.request_id for outcome in ended if outcome.failure},
        )

    def build_connector_worker_meta(self) -> Report | None:
        outcomes, self._outcomes, samples = self._outcomes, [], self.cache.metrics.drain()
        return Report(outcomes, samples) if outcomes or samples else None

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing, since a request runs only once its whole load is in."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since all layers are saved together after the step."""

    def _describe(self, plan: Plan, ranks: Sequence[Contents]) -> tuple[Identity, Layout]:
        """Join what the pipeline's stages hold, since the keys describe the whole model."""
        config, draft = self._config, None
        page = next(rank.page for rank in ranks if rank.page)
        snapshot = next(rank.snapshot for rank in ranks if rank.snapshot)
        if arrays := ranks[-1].draft:
            stored = loaded_model(config.speculative_config.draft_model_config, config)
            draft = DraftModel(stored.folder, arrays, stored.weights_url)
        plan = replace(plan, model=loaded_model(config.model_config, config))
        return describe_host(plan, page, snapshot, draft)

    def _stop_caching(self) -> None:
        logger.warning("The weights are being updated, so the tiered cache is off until a restart")
        self.cache.weights_changed.set()


def _from_all_ranks(value: Any) -> list[Any]:
    """Gather a value from each of this engine's ranks, with the last pipeline stage's last."""
    values = [value]
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            gathered = [values] * group.world_size
            torch.distributed.all_gather_object(gathered, values, group=group.cpu_group)
            values = [value for part in gathered for value in part]
    return values
