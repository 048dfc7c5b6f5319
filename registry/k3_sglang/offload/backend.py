"""Implements HiCache's storage interface. SGLang calls it from threads behind the forward pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from prometheus_client import Counter, Histogram
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.distributed import get_pp_indices
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName, PoolTransferResult
from sglang.srt.runtime_context import get_server_args
from torch import Tensor

from k3_plugin.cache.api import (
    PAGE_TOKENS,
    STOP_SECONDS,
    Exporter,
    Key,
    PageViews,
    Restore,
    TierLabel,
)
from k3_plugin.errors import K3Error
from k3_plugin.serving.cache_identity import DraftModel, open_cache
from k3_sglang import logger
from k3_sglang.compat.hicache import weights_changed
from k3_sglang.compat.prompts import Recent, salts
from k3_sglang.offload.pools import HostPools
from k3_sglang.plan import read_plan

_export = Exporter(Counter, Histogram)


class K3Storage(HiCacheStorage):
    """SGLang moves pages through the `_v1` methods, and snapshots through the `_v2` ones.

    It offers index keys and a draft's pages to `_v2` too. Here they travel with their page.
    """

    # A process keeps its pools, though an operator may detach the backend and attach a new one.
    memory: ClassVar[tuple[HostPools, DraftModel | None] | None] = None
    # Every rank is offered its pages. The cache knows which of them hold copies.
    requires_rank_local_backup = True

    def __init__(self, config: Any, options: dict[str, Any]) -> None:
        self._config = config
        self._counts_requests = config.tp_rank == config.pp_rank == 0
        self._held_snapshot: tuple[list[Key], int] | None = None  # a chain and its slot
        self._slowest_read: dict[Key, TierLabel] = {}  # by the last key read
        self._restored_from, self._salts = Recent(), Recent()  # by request, and by first key
        self._prompt_ends = Recent()  # SGLang does not say which snapshots end a reply

    def on_host_pools_registered(self) -> None:
        if not self.memory:  # `open_storage` calls again
            return
        config, (pools, draft) = self._config, self.memory
        plan = read_plan(resolving_view(server_args := get_server_args()))
        # The keys name the dtype, and for its own model only SGLang knows what "auto" became.
        plan = replace(plan, host=replace(plan.host, dtype=model_config_of(server_args).dtype))
        cache = open_cache(plan, pools.page_arrays, pools.snapshot_arrays, logger, _export, draft)
        layers = range(*get_pp_indices(cache.layout.num_layers, config.pp_rank, config.pp_size))
        cache.attach(layers, config.tp_rank, config.tp_size, pools.page(0), pools.snapshot(0))
        cache.weights_changed = weights_changed
        self._cache, self._pools = cache, pools
        # With no remote tier, no machine has a whole snapshot. SGLang asks every rank anyway.
        is_split = plan.host.machines > 1 and not (plan.cache and plan.cache.remote)
        self._parts = cache.held if is_split else None
        if self._counts_requests:
            logger.info("The tiered cache is on, in %s", cache)

    def close(self, seconds: float = STOP_SECONDS) -> None:
        self._cache.close(seconds)

    def count_tokens(self, request: Any) -> None:
        if self._counts_requests:
            skipped = request.cached_tokens, request.cached_tokens_storage
            tier = self._restored_from.get(request.rid)
            self._cache.metrics.prompt(len(request.origin_input_ids), *skipped, tier)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> PoolTransferResult:
        if weights_changed.is_set():
            return PoolTransferResult.empty()
        chain = self._chain(keys, extra_info)
        local_pages = len(chain) - len(keys)
        self._prompt_ends.put(chain[-1], True)
        match = self._cache.look_up(chain, local_pages, self._parts).wait()
        if match.miss:
            if self._counts_requests:
                self._cache.metrics.miss(match.miss)
            return PoolTransferResult.empty()
        pages = match.restorable - local_pages
        return PoolTransferResult(pages, {PoolName.KV: pages, PoolName.MAMBA: pages}, [pages])

    def batch_get_v1(
        self, keys: list[str], host_indices: Tensor, extra_info: Any = None
    ) -> list[bool]:
        chain, pages = self._pages(keys, host_indices, extra_info)
        restore = self._cache.restore(chain, pages, salt=self._salts.get(chain[0]))
        restored = self._finish(restore, follows=chain[pages.first - 1], ends=chain[-1])
        if restored and restore.slowest_tier != TierLabel.DISK:
            # SGLang never sends these back, and later pages are stored only if these are on disk.
            self._save(chain, pages)
        return [restored] * len(keys)

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        if not (transfer := _snapshot_among(transfers)):
            return _all_done(transfers)
        chain = self._chain(transfer.keys, extra_info)
        snapshot = self._pools.snapshot(int(transfer.host_indices))
        restore = self._cache.restore(chain, snapshot=snapshot)
        restored = self._finish(restore, follows=chain[-1], ends=chain[-1])
        if restored and restore.slowest_tier != TierLabel.DISK:
            self._save(chain, snapshot=snapshot, may_wait=False)
        if restored and self._counts_requests:
            self._cache.metrics.hit(tier := self._slowest_read[chain[-1]])
            self._restored_from.put((extra_info.extra_info or {}).get("request_id"), tier)
        return {transfer.name: [restored]}

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        """Hold a snapshot until its pages come. SGLang leaves its slot alone until then."""
        if transfer := _snapshot_among(transfers):
            self._held_snapshot = self._chain(transfer.keys, extra_info), int(transfer.host_indices)
        return _all_done(transfers)

    def batch_set_v1(
        self, keys: list[str], host_indices: Tensor, extra_info: Any = None
    ) -> list[bool]:
        """Save pages. A dropped write also reports success, as it is only a later miss."""
        chain, pages = self._pages(keys, host_indices, extra_info)
        self._save(chain, pages)
        if self._held_snapshot and self._held_snapshot[0][-1] == chain[-1]:
            self._save_held_snapshot()
        return [True] * len(keys)

    def clear(self) -> None:
        raise K3Error("The tiered cache is shared, so it is kept. `k3 cache prune` empties it.")

    def exists(self, key: str) -> bool:
        """Report no page, since a page without a snapshot restores nothing."""
        return False

    def _unused(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("the k3 backend is used through interface_v1")

    get = set = batch_get = batch_set = _unused

    def _chain(self, hashes: Sequence[str], extra_info: Any) -> list[Key]:
        whole_prompt = (*(extra_info.prefix_keys or ()), *hashes)
        chain = self._cache.keys([bytes.fromhex(text) for text in whole_prompt])
        self._salts.put(chain[0], salts.get(whole_prompt[0]))
        return chain

    def _pages(
        self, hashes: list[str], slots: Tensor, extra_info: Any
    ) -> tuple[list[Key], PageViews]:
        chain, starts = self._chain(hashes, extra_info), slots[::PAGE_TOKENS].tolist()
        first = len(chain) - len(hashes)
        return chain, PageViews(lambda index: self._pools.page(starts[index - first]), first)

    def _save(
        self, chain: list[Key], pages: Any = None, snapshot: Any = None, may_wait: bool = True
    ) -> None:
        salt, ends_reply = self._salts.get(chain[0]), not self._prompt_ends.get(chain[-1])
        self._cache.save(chain, pages, snapshot, may_wait, salt, ends_reply)

    def _save_held_snapshot(self) -> None:
        assert self._held_snapshot
        (chain, slot), self._held_snapshot = self._held_snapshot, None
        self._save(chain, snapshot=self._pools.snapshot(slot))

    def _finish(self, restore: Restore, follows: Key, ends: Key) -> bool:
        """Wait for one of a request's reads. Its hit counts for the slowest tier of them all."""
        if restore.wait():
            earlier = self._slowest_read.get(follows, TierLabel.RAM)
            self._slowest_read = {ends: TierLabel.slowest([earlier, restore.slowest_tier])}
        elif restore.failure and self._counts_requests:
            self._cache.metrics.miss(restore.failure)
        return not restore.failure


def _snapshot_among(transfers: list[Any]) -> Any:
    return next((transfer for transfer in transfers if transfer.name == PoolName.MAMBA), None)


def _all_done(transfers: list[Any]) -> dict[str, list[bool]]:
    return {transfer.name: [True] * len(transfer.keys) for transfer in transfers}
