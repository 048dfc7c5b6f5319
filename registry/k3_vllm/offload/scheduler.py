"""The connector's half in the scheduler. It decides what to load and what to save."""

import json
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from k3_plugin.cache.api import (
    PAGE_TOKENS,
    Export,
    Key,
    Kind,
    Parts,
    PendingLookup,
    Sample,
    TieredCache,
    TierLabel,
    extend_page_hashes,
    following_tokens,
)
from k3_plugin.errors import K3Error
from k3_plugin.hosts.reach import inherits
from k3_plugin.serving.cache_identity import open_described
from k3_vllm import logger
from k3_vllm.offload.messages import Greeting, Jobs, Outcome, Transfer, this_machine
from k3_vllm.offload.metrics import Stats, serve_metrics
from k3_vllm.plan import read_plan
from k3_vllm.replies import Reply, keep_replies

# vLLM asks again after each failed load. Each try is for a shorter prefix, and this is the last.
_MAX_FAILED_LOADS = 2
# A decoding request's pages go out in batches of this many, so that its end has few left to copy.
_MIN_BATCH_PAGES, _MAX_BATCH_PAGES = 16, 128


@dataclass
class _Tracked:
    """What is known of one request. Lengths are in pages."""

    request: Request
    hashes: list[bytes] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)
    lookup: PendingLookup | None = None
    local_pages: int = 0  # in vLLM's own prefix cache
    loading_pages: int = 0
    saved_pages: int = 0  # in the tiers, or on their way there
    restored_from: TierLabel | None = None
    failed_at: list[int] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)


@inherits("_cache_hit_source")
class SchedulerSide(KVConnectorBase_V1, SupportsHMA):
    cache: TieredCache
    _cache_hit_source = CacheHitSource.DISK  # for vLLM's own metrics, which ask before the read

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config = vllm_config
        # An EAGLE or MTP draft's cache for a token also depends on this many that follow it.
        self._lookahead = vllm_config.num_hash_lookahead_tokens
        self._image_settings = _image_settings(vllm_config.model_config)
        self._state_block_sizes = {  # by cache group
            number: group.block_size
            for number, group in enumerate(kv_cache_config.kv_cache_groups)
            if issubclass(group.manager_cls, MambaManager)
        }
        self._tracked: dict[str, _Tracked] = {}
        self._finished: dict[str, _Tracked] = {}  # since the last step
        self._jobs = Jobs()
        self._samples: list[Sample] = []
        self._export: Export | None = None
        self._parts: Parts | None = None

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._replies = keep_replies(kv_cache_manager.block_pool)
        self._replies.wanted = True

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Greeting]) -> None:
        """Open the cache as the workers describe it."""
        plan, (first, *others) = read_plan(self._config), metadata.values()
        assert plan.cache
        if odd := next((other for other in others if other.identity != first.identity), None):
            raise K3Error(
                f"The ranks on {first.machine} and {odd.machine} have different weights or "
                "settings. Give every machine the same checkpoint and K3_* variables."
            )
        if not plan.cache.remote:
            self._parts = parts_on(this_machine(self._config), metadata.values())
        if envs.VLLM_USE_RUST_FRONTEND:
            self._export = serve_metrics(plan.cache.metrics_address, self._config)
        self.cache = open_described(plan, first.identity, first.layout, logger, self._export)
        logger.info("The tiered cache is on, in %s", self.cache)

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role != KVConnectorRole.SCHEDULER:  # a worker's come with its report
            return None
        samples, self._samples = self._samples + self.cache.metrics.drain(), []
        return Stats({"samples": samples}) if samples else None

    def on_new_request(self, request: Request) -> None:
        # Embeddings have no token ids to be keyed by, and a streamed input may be rewritten.
        if request.prompt_embeds is None and not request.resumable:
            self._tracked[request.request_id] = _Tracked(request)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        if tracked := self._tracked.pop(request.request_id, None):
            self._finished[request.request_id] = tracked
        return False, None

    def has_pending_block_frees(self) -> bool:
        """Stop vLLM from preempting a request for blocks that are held for this step only."""
        return bool(self._replies.ended)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Count the tokens that a restore would add, or return None while the look-up runs."""
        tracked = self._tracked.get(request.request_id)
        local_pages = num_computed_tokens // PAGE_TOKENS
        comes_prefilled = (request.kv_transfer_params or {}).get("do_remote_prefill")
        if not tracked or request.skip_reading_external_kv or comes_prefilled:
            return 0, False
        pages = min([self._keyed_pages(request.num_tokens), *(n - 1 for n in tracked.failed_at)])
        if pages <= local_pages or len(tracked.failed_at) >= _MAX_FAILED_LOADS:
            return 0, False
        if tracked.lookup is None or tracked.local_pages != local_pages:
            tracked.local_pages, chain = local_pages, self._chain(tracked, pages)
            tracked.lookup = self.cache.look_up(chain, local_pages, self._parts)
        if (match := tracked.lookup.poll()) is None:
            return None, False

        tracked.saved_pages = match.stored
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
        for started in scheduler_output.scheduled_new_reqs:
            if tracked := self._tracked.get(started.req_id):
                self._count_prompt(tracked, started.num_computed_tokens)
        blocks = scheduler_output.kv_connector_block_state
        for request_id in blocks.req_ids & self._tracked.keys():
            tracked = self._tracked[request_id]
            saves = self._snapshots(tracked, blocks.boundary_state_offloads.get(request_id, ()))
            scheduled = scheduler_output.num_scheduled_tokens.get(request_id, 0)
            if pages := self._pages_due(tracked, scheduled):
                saves.setdefault(pages, {})
            for pages, states in sorted(saves.items()):
                self._save(tracked, pages, blocks.get_block_ids(request_id), states)
        for reply in self._replies.ended:
            self._save_reply(reply)
        self._finished.clear()
        jobs, self._jobs = self._jobs, Jobs()
        return jobs

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """Count each load as a hit or a miss, once every rank has ended it."""
        if report := connector_output.kv_connector_worker_meta:
            (self._export or self._samples.extend)(report.samples)
            for outcome in report.outcomes:
                if tracked := self._tracked.get(outcome.request_id):
                    tracked.outcomes.append(outcome)
        for request_id in connector_output.finished_recving or ():
            if (tracked := self._tracked.get(request_id)) and tracked.outcomes:
                outcomes, tracked.outcomes = tracked.outcomes, []
                if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
                    tracked.failed_at.append(tracked.loading_pages)
                    self.cache.metrics.miss(failures[0])
                else:
                    tracked.restored_from = TierLabel.slowest(outcome.tier for outcome in outcomes)
                    self.cache.metrics.hit(tracked.restored_from)

    def _snapshots(self, tracked: _Tracked, offers: Any) -> dict[int, dict[int, int]]:
        """Return the blocks of each whole snapshot that vLLM offers, by its depth in pages."""
        request = tracked.request
        found: dict[int, dict[int, int]] = defaultdict(dict)
        # A speculative step may settle a state only after the connector has had its turn.
        end = request.num_prompt_tokens if self._config.num_speculative_tokens else math.inf
        for group, block, tokens in offers:
            if tokens % PAGE_TOKENS == 0 and tokens < end:
                found[tokens // PAGE_TOKENS][group] = block
        groups = self._state_block_sizes.keys()
        return {pages: states for pages, states in found.items() if states.keys() == groups}

    def _pages_due(self, tracked: _Tracked, scheduled: int) -> int:
        """Return how many pages to have saved after this step, or 0 if it need save none."""
        request = tracked.request
        computed = request.num_computed_tokens
        # Pages go out with each chunk of a prefill, so that no step copies a whole long prompt.
        prompt_pages = self._keyed_pages(request.num_prompt_tokens)
        pages = min((computed + scheduled) // PAGE_TOKENS, prompt_pages)
        if pages * PAGE_TOKENS > computed:
            return pages
        settled = (computed - request.num_in_flight_tokens) // PAGE_TOKENS
        due = min(settled, self._keyed_pages(request.num_tokens)) - tracked.saved_pages
        return tracked.saved_pages + min(due, _MAX_BATCH_PAGES) if due >= _MIN_BATCH_PAGES else 0

    def _save_reply(self, reply: Reply) -> None:
        request, snapshot = reply.request, reply.snapshot
        pages = snapshot.tokens // PAGE_TOKENS
        if tracked := self._finished.get(request.request_id):
            table = [[block.block_id for block in blocks] for blocks in reply.table]
            self._save(tracked, pages, table, {g: b.block_id for g, b in snapshot.blocks.items()})

    def _save(self, tracked: _Tracked, pages: int, table: Any, states: dict[int, int]) -> None:
        tracked.saved_pages = max(tracked.saved_pages, pages)
        self._jobs.saves.append(self._transfer(tracked, pages, table, states))

    def _transfer(self, tracked: _Tracked, pages: int, table: Any, states: Any) -> Transfer:
        request, chain = tracked.request, self._chain(tracked, pages)
        blocks = {g: list(ids) for g, ids in enumerate(table) if g not in self._state_block_sizes}
        salt, in_reply = request.cache_salt or "", pages * PAGE_TOKENS > request.num_prompt_tokens
        return Transfer(request.request_id, chain, blocks, states, salt, ends_reply=in_reply)

    def _count_prompt(self, tracked: _Tracked, cached: int) -> None:
        if not tracked.request.num_preemptions:
            restored = (tracked.loading_pages - tracked.local_pages) * PAGE_TOKENS
            tokens = tracked.request.num_prompt_tokens
            self.cache.metrics.prompt(tokens, cached, restored, tracked.restored_from)

    def _keyed_pages(self, tokens: int) -> int:
        """Count the pages that a request can resume after. Its last token is always computed."""
        return max(0, tokens - max(1, self._lookahead)) // PAGE_TOKENS

    def _chain(self, tracked: _Tracked, pages: int) -> list[Key]:
        if len(tracked.keys) < pages:
            request = tracked.request
            tokens = request.all_token_ids[: pages * PAGE_TOKENS + self._lookahead]
            extras = image_extras(request.mm_features, self._image_settings, self._lookahead)
            for page in range(len(tracked.keys), pages) if self._lookahead else ():
                following = following_tokens(tokens, page, self._lookahead)
                extras[page] = extras.get(page, b"") + following
            del tokens[pages * PAGE_TOKENS :]
            extend_page_hashes(tracked.hashes, tokens, request.cache_salt, extras)
            tracked.keys += self.cache.keys(tracked.hashes[len(tracked.keys) :])
        return tracked.keys[:pages]


def parts_on(machine: str, ranks: Collection[Greeting]) -> Parts | None:
    """Return what one machine's disk holds of a prefix, or None if it holds all of it.

    The other machines are sent the same saves. If one has lost its part, the load fails.
    """
    here = [rank.held for rank in ranks if rank.machine == machine]
    if len(here) == len(ranks):
        return None
    parts = {kind: list({region for held in here for region in held[kind]}) for kind in Kind}
    if not parts[Kind.STATE]:
        raise K3Error(
            f"The scheduler runs on {machine}, which has no KDA layer, so it cannot tell where "
            "a prompt may resume. Set K3_CACHE_REMOTE."
        )
    return parts


def image_extras(features: list[Any], settings: bytes, lookahead: int = 0) -> dict[int, bytes]:
    """Name each image in the page where it starts, as its placeholder tokens say nothing of it."""
    extras: dict[int, bytes] = defaultdict(lambda: settings)
    for feature in features:
        start, length = feature.mm_position.offset, feature.mm_position.length
        page = max(0, start - lookahead) // PAGE_TOKENS
        extras[page] += f"\0{start}\0{length}\0{feature.identifier}".encode()
    return dict(extras)


def _image_settings(model: Any) -> bytes:
    vision = model.hf_config.to_dict().get("vision_config")
    processor = model.multimodal_config and model.multimodal_config.mm_processor_kwargs
    settings = [vision, model.hf_image_processor_config, processor]
    return json.dumps(settings, sort_keys=True, default=str).encode()
