"""Describes HiCache's host pools to the tiered cache, and finds pages and snapshots in them.

These pools are in RAM. SGLang itself moves data between them and the device.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from torch import Tensor

from k3_plugin.cache.api import PAGE_TOKENS, Array, Draft, Kind, UnknownLayoutError, Views

_NEEDED = {PoolName.KV, PoolName.MAMBA}
_KNOWN = {*_NEEDED, PoolName.INDEXER, PoolName.DRAFT}


class _PagedArray(NamedTuple):
    array: Array
    pages: Tensor  # [page, layer, ...]


class HostPools:
    """One rank's pools. A page has the same place in those of rows, index keys and a draft."""

    def __init__(self, entries: Mapping[str, Any], ranks: int, draft_heads: int = 0) -> None:
        """`entries` pair each host pool with its device's, and `draft_heads` are over all ranks."""
        if not _NEEDED <= set(entries) <= _KNOWN:
            raise UnknownLayoutError(f"its pools are {sorted(map(str, entries))}")
        self._states = entries[PoolName.MAMBA].host_pool
        if len(self._states.conv_buffer) != 1 or self._states.slot_state_buffers:
            raise UnknownLayoutError("a state has more parts than a history and a matrix")
        paged = [_mla_rows(entries[PoolName.KV], "rows")]
        if index := entries.get(PoolName.INDEXER):
            paged.append(_index_keys(index))
        draft = entries.get(PoolName.DRAFT)
        drafted = _draft_arrays(draft, draft_heads, ranks) if draft else []

        self._paged = paged + drafted
        self.page_arrays = [each.array for each in paged]
        self.snapshot_arrays = _snapshot_arrays(self._states, ranks)
        self.draft = None
        if drafted:
            self.draft = Draft(Kind.PAGE, drafted[0].pages.shape[1], [d.array for d in drafted])

    def page(self, first_token: int) -> Views:
        index = first_token // PAGE_TOKENS
        return {array.name: pages[index].unbind(0) for array, pages in self._paged}

    def snapshot(self, slot: int) -> Views:
        states = self._states.temporal_buffer[slot, :, 0]
        history = self._states.conv_buffer[0][slot, :, 0].unflatten(2, (3, states.shape[1], -1))
        return {"state": states.unbind(0), "history": history.unbind(0)}


def _snapshot_arrays(pool: Any, ranks: int) -> list[Array]:
    heads, values, keys = pool.temporal_state_shape
    history_shape = (pool.conv_state_shapes[0][0], 3, heads * ranks, keys)
    return [
        Array("state", pool.temporal_dtype, (heads * ranks, values, keys), split_axis=0),
        Array("history", pool.conv_dtype, history_shape, split_axis=2),
    ]


def _mla_rows(entry: Any, name: str) -> _PagedArray:
    pool = entry.host_pool
    rows = _by_page(pool, pool.kv_buffer)[..., 0, :]
    if pool.dsa_kv_cache_store_fp8:  # fp8 values, their scales and a bf16 part, side by side
        name, rows = f"sglang fp8_ds_mla {name}", rows.view(torch.uint8)
    else:
        rows = rows.view(entry.device_pool.dtype)  # SGLang holds fp8 as bytes
    return _PagedArray(Array(name, rows.dtype, tuple(rows.shape[2:])), rows)


def _index_keys(entry: Any) -> _PagedArray:
    """Takes a page's keys and scales as they are. Their order and fp8 type vary on AMD's GPUs."""
    from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
    from sglang.srt.layers.attention.dsa.utils import aiter_can_use_preshuffle_paged_mqa

    order = "shuffled" if aiter_can_use_preshuffle_paged_mqa() else "in order"
    keys = entry.host_pool.index_k_with_scale_buffer[:, :, 0]
    name = f"sglang index keys, {order}, {str(fp8_dtype).removeprefix('torch.')}"
    return _PagedArray(Array(name, keys.dtype, tuple(keys.shape[2:])), keys)


def _draft_arrays(entry: Any, heads: int, ranks: int) -> list[_PagedArray]:
    pool = entry.host_pool
    if type(pool) is MLATokenToKVPoolHost:
        return [_mla_rows(entry, "sglang draft rows")]
    plain = type(pool) in (MHATokenToKVPoolHost, AsymmetricMHATokenToKVPoolHost)
    if not plain or pool.storage_format_tag:
        raise UnknownLayoutError("its draft's pages have scales, or their heads first")
    # Beside data-parallel attention, each rank may run the whole draft.
    split_axis = None if ranks > 1 and pool.head_num == heads > 1 else 1

    def describe(name: str, buffer: Tensor) -> _PagedArray:
        pages = _by_page(pool, buffer).view(entry.device_pool.dtype)
        shape = (PAGE_TOKENS, heads, pages.shape[-1])
        return _PagedArray(Array(f"sglang draft {name}", pages.dtype, shape, split_axis), pages)

    return [describe("keys", pool.k_buffer), describe("values", pool.v_buffer)]


def _by_page(pool: Any, buffer: Tensor) -> Tensor:
    """Views a pool's buffer as [page, layer, token, head, channel]."""
    if pool.layout not in ("page_first", "page_first_direct") or pool.page_size != PAGE_TOKENS:
        raise UnknownLayoutError(f"{pool.layout} pages of {pool.page_size} tokens")
    if pool.layout == "page_first_direct":
        return buffer
    return buffer.unflatten(0, (-1, PAGE_TOKENS)).transpose(1, 2)
