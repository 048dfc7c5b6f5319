"""The connector's half in the scheduler: it decides what to load and what to save."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from k3_plugin.cache.keys import Key, extend_page_hashes
from k3_plugin.cache.lookup import PendingLookup
from k3_plugin.cache.pieces import PAGE_TOKENS
from k3_plugin.cache.store import Store
from k3_plugin.cache.tiers import TIER_NAMES
from k3_vllm.offload.messages import Jobs, Outcome, Transfer

# vLLM asks again after each failed load. Each try is for a shorter prefix, and this is the last.
_MAX_FAILED_LOADS = 2


@dataclass
class _Tracked:
    request: Request
    hashes: list[bytes] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)
    lookup: PendingLookup | None = None
    local_pages: int = 0
    loading_pages: int = 0
    failed_at: list[int] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)


class SchedulerSide:
    def __init__(self, store: Store, kv_cache_config: KVCacheConfig, image_settings: bytes) -> None:
        self._store, self._image_settings = store, image_settings
        self._groups = kv_cache_config.kv_cache_groups
        self._state_groups = {
            number
            for number, group in enumerate(self._groups)
            if issubclass(group.manager_cls, MambaManager)
        }
        self._tracked: dict[str, _Tracked] = {}
        self._jobs = Jobs()

    def track(self, request: Request) -> None:
        # Embeddings have no token ids to be keyed by, and a streamed input may be rewritten.
        if request.prompt_embeds is None and not request.resumable:
            self._tracked[request.request_id] = _Tracked(request)

    def forget(self, request: Request) -> None:
        self._tracked.pop(request.request_id, None)

    def matched_tokens(self, request: Request, local: int) -> int | None:
        """Beyond those that vLLM has itself. None while the look-up is still running."""
        tracked = self._tracked.get(request.request_id)
        if (
            not tracked
            or request.skip_reading_external_kv
            or len(tracked.failed_at) >= _MAX_FAILED_LOADS
        ):
            return 0
        pages = min([(request.num_tokens - 1) // PAGE_TOKENS, *(n - 1 for n in tracked.failed_at)])
        if pages * PAGE_TOKENS <= local:
            return 0
        if tracked.lookup is None or tracked.local_pages != local // PAGE_TOKENS:
            tracked.local_pages = local // PAGE_TOKENS
            tracked.lookup = PendingLookup(
                self._store, self._chain(tracked, pages), tracked.local_pages
            )
        if (found := tracked.lookup.poll()) is None:
            return None

        if found.snapshot < found.pages < pages:  # it leaves the stored pages here: a branch point
            request.shared_prefix_boundary = max(
                request.shared_prefix_boundary, found.pages * PAGE_TOKENS
            )
        return max(0, found.snapshot * PAGE_TOKENS - local)

    def allocated(self, request: Request, table: tuple[list[int], ...], external: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if not tracked or not tracked.lookup:
            return
        found, tracked.lookup = tracked.lookup.poll(), None
        if external:
            pages = tracked.loading_pages = tracked.local_pages + external // PAGE_TOKENS
            slots = {
                g: table[g][(pages * PAGE_TOKENS - 1) // self._groups[g].block_size]
                for g in self._state_groups
            }
            self._jobs.loads.append(
                self._transfer(tracked, pages, table, slots, tracked.local_pages)
            )
        elif found and found.miss and not tracked.failed_at:
            self._store.metrics.miss(found.miss)

    def take_jobs(self, output: SchedulerOutput) -> Jobs:
        blocks = output.kv_connector_block_state
        for request_id in blocks.req_ids & self._tracked.keys():
            tracked = self._tracked[request_id]
            request = tracked.request
            snapshots: dict[int, dict[int, int]] = defaultdict(dict)
            for group, block, tokens in blocks.boundary_state_offloads.get(request_id, ()):
                if tokens % PAGE_TOKENS == 0:
                    snapshots[tokens // PAGE_TOKENS][group] = block
            saves = {
                n: slots for n, slots in snapshots.items() if slots.keys() == self._state_groups
            }

            # Pages go out with each chunk of a prefill, so that no step copies a whole long prompt.
            computed = request.num_computed_tokens
            end = computed + output.num_scheduled_tokens.get(request_id, 0)
            pages = min(end, request.num_prompt_tokens - 1) // PAGE_TOKENS
            if pages > computed // PAGE_TOKENS:
                saves.setdefault(pages, {})
            for pages, slots in sorted(saves.items()):
                self._jobs.saves.append(
                    self._transfer(tracked, pages, blocks.get_block_ids(request_id), slots)
                )
        jobs, self._jobs = self._jobs, Jobs()
        return jobs

    def loads_ended(self, output: KVConnectorOutput) -> None:
        for outcome in getattr(output.kv_connector_worker_meta, "ranks", ()):
            if tracked := self._tracked.get(outcome.request_id):
                tracked.outcomes.append(outcome)
        for request_id in output.finished_recving or ():
            if (tracked := self._tracked.get(request_id)) and tracked.outcomes:
                outcomes, tracked.outcomes = tracked.outcomes, []
                if failure := next(
                    (outcome.failure for outcome in outcomes if outcome.failure), None
                ):
                    tracked.failed_at.append(tracked.loading_pages)
                    self._store.metrics.miss(failure)
                else:
                    self._store.metrics.hit(
                        max((outcome.tier for outcome in outcomes), key=TIER_NAMES.index)
                    )

    def _transfer(
        self, tracked: _Tracked, pages: int, table: Any, slots: dict[int, int], first: int = 0
    ) -> Transfer:
        page_blocks = {g: list(ids) for g, ids in enumerate(table) if g not in self._state_groups}
        return Transfer(
            tracked.request.request_id, self._chain(tracked, pages), page_blocks, slots, first
        )

    def _chain(self, tracked: _Tracked, pages: int) -> list[Key]:
        if len(tracked.keys) < pages:
            request = tracked.request
            tokens = request.all_token_ids[: pages * PAGE_TOKENS]
            extras = image_extras(request.mm_features, self._image_settings)
            extend_page_hashes(tracked.hashes, tokens, request.cache_salt, extras)
            tracked.keys += self._store.keys(tracked.hashes[len(tracked.keys) :])
        return tracked.keys[:pages]


def image_extras(features: list[Any], settings: bytes) -> dict[int, bytes]:
    """Placeholder tokens say nothing of an image, so its hash joins the page where it starts."""
    extras: dict[int, bytes] = defaultdict(lambda: settings)
    for feature in features:
        place = feature.mm_position
        extras[place.offset // PAGE_TOKENS] += (
            f"\0{place.offset}\0{place.length}\0{feature.identifier}".encode()
        )
    return dict(extras)
