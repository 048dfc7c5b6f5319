"""Describes HiCache's host pools to the tiered cache, and finds pages and snapshots in them."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolName

from k3_plugin.cache.api import PAGE_TOKENS, Array, UnknownLayoutError, Views


class HostPools:
    """HiCache's pools in RAM. SGLang itself moves data between them and the device."""

    def __init__(self, pools: Mapping[str, Any]) -> None:
        if set(pools) != {PoolName.KV, PoolName.MAMBA}:
            raise UnknownLayoutError(f"its pools are {sorted(map(str, pools))}")
        pages, states = pools[PoolName.KV], pools[PoolName.MAMBA]
        if (
            pages.layout not in ("page_first", "page_first_direct")
            or pages.page_size != PAGE_TOKENS
        ):
            raise UnknownLayoutError(f"{pages.layout} pages of {pages.page_size} tokens")
        if len(states.conv_buffer) != 1 or states.slot_state_buffers:
            raise UnknownLayoutError("a state has more parts than a history and a matrix")
        self._pages, self._states = pages, states

    def describe(self, ranks: int) -> tuple[list[Array], list[Array]]:
        """Return the arrays of a page and of a snapshot, over all tensor-parallel ranks."""
        pages, states = self._pages, self._states
        heads, values, keys = states.temporal_state_shape
        history_shape = (states.conv_state_shapes[0][0], 3, heads * ranks, keys)
        rows = Array("rows", pages.dtype, (PAGE_TOKENS, pages.kv_cache_dim))
        state = Array("state", states.temporal_dtype, (heads * ranks, values, keys), split_axis=0)
        return [rows], [state, Array("history", states.conv_dtype, history_shape, split_axis=2)]

    def page(self, first_token: int) -> Views:
        rows = self._pages.kv_buffer
        if self._pages.layout == "page_first_direct":
            return {"rows": rows[first_token // PAGE_TOKENS, :, :, 0].unbind(0)}
        return {"rows": rows[first_token : first_token + PAGE_TOKENS, :, 0].unbind(1)}

    def snapshot(self, slot: int) -> Views:
        states = self._states.temporal_buffer[slot, :, 0]
        history = self._states.conv_buffer[0][slot, :, 0].unflatten(2, (3, states.shape[1], -1))
        return {"state": states.unbind(0), "history": history.unbind(0)}
