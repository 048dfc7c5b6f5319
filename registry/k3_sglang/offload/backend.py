"""HiCache's storage interface. SGLang calls it from threads of its own, behind the forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import Counter, Histogram
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.distributed import get_pp_indices
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.runtime_context import get_server_args
from torch import Tensor

from k3_plugin.cache.identify import cache_config, identify
from k3_plugin.cache.keys import Key
from k3_plugin.cache.lookup import PendingLookup
from k3_plugin.cache.metrics import Exporter, Metrics
from k3_plugin.cache.pieces import PAGE_TOKENS
from k3_plugin.cache.restore import Restore
from k3_plugin.cache.saver import Saver
from k3_plugin.cache.store import Store
from k3_plugin.cache.tensors import PageViews, RankPart, check_layout
from k3_plugin.cache.tiers import TIER_NAMES
from k3_plugin.errors import K3Error
from k3_sglang import logger
from k3_sglang.compat.hicache import weights_changed
from k3_sglang.offload.pools import HostPools
from k3_sglang.plan import read_plan

_export = Exporter(Counter, Histogram)


class K3Storage(HiCacheStorage):
    def __init__(self, config: HiCacheStorageConfig, options: dict[str, Any]) -> None:
        self._ranks = config
        self._counts_requests = config.tp_rank == config.pp_rank == 0
        self._state_to_save: tuple[list[Key], int] | None = None
        self._slowest_read: dict[Key, str] = {}

    def on_host_pools_registered(self) -> None:
        server_args, ranks = get_server_args(), self._ranks
        plan = read_plan(resolving_view(server_args))
        assert plan.cache, "the backend is named, so the plan has a cache"
        config, self._pools = cache_config(plan.model.raw_config), HostPools(self.registered_pools)
        dtypes = model_config_of(server_args).dtype, *self._pools.dtypes
        identity = identify(
            plan.model.folder, config, plan.cache.folder, *dtypes, numerics=plan.key_facts
        )

        layers = range(*get_pp_indices(config.num_layers, ranks.pp_rank, ranks.pp_size))
        self._part = RankPart.of(config, layers, ranks.tp_rank, ranks.tp_size)
        check_layout(identity.layout, self._part, self._pools.page(0), self._pools.slots(0))
        self._store = Store(plan.cache, identity, Metrics(logger, _export), plan.host.ranks_here)
        self._saver = Saver(self._store, self._part)
        if self._counts_requests:
            logger.info("The tiered cache is on, in %s", self._store)

    def close(self) -> None:
        self._store.close()

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> PoolTransferResult:
        if weights_changed.is_set():
            return PoolTransferResult.empty()
        chain = self._chain(keys, extra_info)
        local = len(chain) - len(keys)
        found = PendingLookup(self._store, chain, local).wait()
        if not found.snapshot:
            self._count_miss(found.miss)
            return PoolTransferResult.empty()
        pages = found.snapshot - local
        return PoolTransferResult(pages, {PoolName.KV: pages, PoolName.MAMBA: pages}, [pages])

    def batch_get_v1(
        self, keys: list[str], host_indices: Tensor, extra_info: Any = None
    ) -> list[bool]:
        chain, first, page = self._pages(keys, host_indices, extra_info)
        restore = Restore(self._store, self._part, chain, range(first, len(chain)), page)
        restored = self._finish(restore, chain[first - 1], chain[-1])
        if restored and restore.tier != "disk":
            # SGLang never sends these back, and what follows them is stored only after them.
            self._saver.wait_for_room()
            self._saver.save_pages(chain, page, first)
        return [restored] * len(keys)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        (transfer,) = transfers
        chain, slots = (
            self._chain(transfer.keys, extra_info),
            self._pools.slots(int(transfer.host_indices)),
        )
        restore = Restore(self._store, self._part, chain, slots=slots)
        restored = self._finish(restore, chain[-1], chain[-1])
        if restored and restore.tier != "disk":
            self._saver.save_state(chain, slots)
        if restored and self._counts_requests:
            self._store.metrics.hit(self._slowest_read[chain[-1]])
        return {transfer.name: [restored]}

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        """A node's state comes before its pages. Its slot stays ours until they have come too."""
        (transfer,) = transfers
        self._state_to_save = self._chain(transfer.keys, extra_info), int(transfer.host_indices)
        if not self._part.writes_pages:
            self._save_state()
        return {transfer.name: [True]}

    def batch_set_v1(
        self, keys: list[str], host_indices: Tensor, extra_info: Any = None
    ) -> list[bool]:
        """Reports success even for a dropped write, which is counted, and is only a later miss."""
        chain, first, page = self._pages(keys, host_indices, extra_info)
        if not weights_changed.is_set():
            self._saver.wait_for_room()
            self._saver.save_pages(chain, page, first)
        if self._state_to_save and self._state_to_save[0][-1] == chain[-1]:
            self._save_state()
        return [True] * len(keys)

    def clear(self) -> None:
        raise K3Error("The tiered cache is shared, so it is kept. `k3 cache prune` empties it.")

    def exists(self, key: str) -> bool:
        """Pages alone restore nothing."""
        return False

    def _whole_pages_only(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("the k3 backend is used through interface_v1")

    get = set = batch_get = batch_set = _whole_pages_only

    def _chain(self, hashes: Sequence[str], extra_info: Any) -> list[Key]:
        return self._store.keys(
            [bytes.fromhex(text) for text in (*(extra_info.prefix_keys or ()), *hashes)]
        )

    def _pages(
        self, hashes: Sequence[str], host_indices: Tensor, extra_info: Any
    ) -> tuple[list[Key], int, Callable[[int], PageViews]]:
        """The whole chain, where these pages start in it, and their views by place in the chain."""
        chain, starts = self._chain(hashes, extra_info), host_indices[::PAGE_TOKENS].tolist()
        first = len(chain) - len(hashes)
        return chain, first, lambda index: self._pools.page(starts[index - first])

    def _save_state(self) -> None:
        assert self._state_to_save
        (chain, slot), self._state_to_save = self._state_to_save, None
        if not weights_changed.is_set():
            self._saver.wait_for_room()
            self._saver.save_state(chain, self._pools.slots(slot))

    def _finish(self, restore: Restore, follows: Key, ends: Key) -> bool:
        """A request's reads come one after another, and its hit counts for their slowest tier."""
        if not restore.wait():
            self._count_miss(restore.failure or "")
            return False
        tiers = restore.tier, self._slowest_read.get(follows, restore.tier)
        self._slowest_read = {ends: max(tiers, key=TIER_NAMES.index)}
        return True

    def _count_miss(self, cause: str) -> None:
        if self._counts_requests:
            self._store.metrics.miss(cause)
