"""The connector's half in the scheduler. It decides what to load and what to save."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from k3_plugin.cache.api import (
    PAGE_TOKENS,
    Key,
    PendingLookup,
    TieredCache,
    TierLabel,
    extend_page_hashes,
)
from k3_vllm.offload.messages import Jobs, Outcome, Transfer

# vLLM asks again after each failed load. Each try is for a shorter prefix, and this is the last.
_MAX_FAILED_LOADS = 2


@dataclass
class _Tracked:
    """What is known of one request. Lengths are in pages."""

    request: Request
    hashes: list[bytes] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)
    lookup: PendingLookup | None = None
    local_pages: int = 0  # in vLLM's own prefix cache
    loading_pages: int = 0
    failed_at: list[int] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)


class SchedulerSide(KVConnectorBase_V1, SupportsHMA):
    cache: TieredCache

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._image_settings = _image_settings(vllm_config.model_config)
        self._state_block_sizes = {  # by cache group
            number: group.block_size
            for number, group in enumerate(kv_cache_config.kv_cache_groups)
            if issubclass(group.manager_cls, MambaManager)
        }
        self._tracked: dict[str, _Tracked] = {}
        self._jobs = Jobs()

    def on_new_request(self, request: Request) -> None:
        # Embeddings have no token ids to be keyed by, and a streamed input may be rewritten.
        if request.prompt_embeds is None and not request.resumable:
            self._tracked[request.request_id] = _Tracked(request)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        self._tracked.pop(request.request_id, None)
        return False, None

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Count the tokens that a restore would add, or return None while the look-up runs."""
        tracked = self._tracked.get(request.request_id)
        local_pages = num_computed_tokens // PAGE_TOKENS
        if not tracked or request.skip_reading_external_kv:
            return 0, False
        pages = min([(request.num_tokens - 1) // PAGE_TOKENS, *(n - 1 for n in tracked.failed_at)])
        if pages <= local_pages or len(tracked.failed_at) >= _MAX_FAILED_LOADS:
            return 0, False
        if tracked.lookup is None or tracked.local_pages != local_pages:
            tracked.local_pages = local_pages
            tracked.lookup = self.cache.look_up(self._chain(tracked, pages), local_pages)
        if (match := tracked.lookup.poll()) is None:
            return None, False

        if match.restorable < match.stored < pages:  # it parts from a stored prompt: snapshot there
            branch = match.stored * PAGE_TOKENS
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, branch)
        tokens = max(0, match.restorable * PAGE_TOKENS - num_computed_tokens)
        return tokens, bool(tokens)  # always asynchronous: vLLM ignores any other load's failure

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        tracked = self._tracked.get(request.request_id)
        if not tracked or not tracked.lookup:
            return
        match, tracked.lookup = tracked.lookup.poll(), None
        if num_external_tokens:
            pages = tracked.loading_pages = tracked.local_pages + num_external_tokens // PAGE_TOKENS
            table, last = blocks.get_block_ids(), pages * PAGE_TOKENS - 1
            states = {g: table[g][last // size] for g, size in self._state_block_sizes.items()}
            load = self._transfer(tracked, pages, table, states)
            self._jobs.loads.append(load._replace(first_page=tracked.local_pages))
        elif match and match.miss and not tracked.failed_at:
            self.cache.metrics.miss(match.miss)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Jobs:
        """Add this step's saves to the loads so far, and hand them all to the workers."""
        blocks = scheduler_output.kv_connector_block_state
        state_groups = self._state_block_sizes.keys()
        for request_id in blocks.req_ids & self._tracked.keys():
            tracked = self._tracked[request_id]
            snapshots: dict[int, dict[int, int]] = defaultdict(dict)
            for group, block, tokens in blocks.boundary_state_offloads.get(request_id, ()):
                if tokens % PAGE_TOKENS == 0:
                    snapshots[tokens // PAGE_TOKENS][group] = block
            saves = {n: states for n, states in snapshots.items() if states.keys() == state_groups}

            # Pages go out with each chunk of a prefill, so that no step copies a whole long prompt.
            computed = tracked.request.num_computed_tokens
            end = computed + scheduler_output.num_scheduled_tokens.get(request_id, 0)
            pages = min(end, tracked.request.num_prompt_tokens - 1) // PAGE_TOKENS
            if pages > computed // PAGE_TOKENS:
                saves.setdefault(pages, {})
            for pages, states in sorted(saves.items()):
                table = blocks.get_block_ids(request_id)
                self._jobs.saves.append(self._transfer(tracked, pages, table, states))
        jobs, self._jobs = self._jobs, Jobs()
        return jobs

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """Count each load as a hit or a miss, once every rank has ended it."""
        for outcome in getattr(connector_output.kv_connector_worker_meta, "ranks", ()):
            if tracked := self._tracked.get(outcome.request_id):
                tracked.outcomes.append(outcome)
        for request_id in connector_output.finished_recving or ():
            if (tracked := self._tracked.get(request_id)) and tracked.outcomes:
                outcomes, tracked.outcomes = tracked.outcomes, []
                if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
                    tracked.failed_at.append(tracked.loading_pages)
                    self.cache.metrics.miss(failures[0])
                else:
                    self.cache.metrics.hit(TierLabel.slowest(outcome.tier for outcome in outcomes))

    def _transfer(self, tracked: _Tracked, pages: int, table: Any, states: Any) -> Transfer:
        blocks = {g: list(ids) for g, ids in enumerate(table) if g not in self._state_block_sizes}
        return Transfer(tracked.request.request_id, self._chain(tracked, pages), blocks, states)

    def _chain(self, tracked: _Tracked, pages: int) -> list[Key]:
        if len(tracked.keys) < pages:
            request = tracked.request
            tokens = request.all_token_ids[: pages * PAGE_TOKENS]
            extras = image_extras(request.mm_features, self._image_settings)
            extend_page_hashes(tracked.hashes, tokens, request.cache_salt, extras)
            tracked.keys += self.cache.keys(tracked.hashes[len(tracked.keys) :])
        return tracked.keys[:pages]


def image_extras(features: list[Any], settings: bytes) -> dict[int, bytes]:
    """Name each image in the page where it starts, as its placeholder tokens say nothing of it."""
    extras: dict[int, bytes] = defaultdict(lambda: settings)
    for feature in features:
        start, length = feature.mm_position.offset, feature.mm_position.length
        extras[start // PAGE_TOKENS] += f"\0{start}\0{length}\0{feature.identifier}".encode()
    return dict(extras)


def _image_settings(model: Any) -> bytes:
    vision = model.hf_config.to_dict().get("vision_config")
    processor = model.multimodal_config and model.multimodal_config.mm_processor_kwargs
    settings = [vision, model.hf_image_processor_config, processor]
    return json.dumps(settings, sort_keys=True, default=str).encode()
