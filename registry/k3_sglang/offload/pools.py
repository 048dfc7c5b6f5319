"""Views of HiCache's host pools, as the pages and slots that records hold."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolName

from k3_plugin.cache.pieces import PAGE_TOKENS
from k3_plugin.cache.tensors import PageViews, StateViews, unknown_layout


class HostPools:
    """SGLang itself moves data between these and the device, through pinned memory."""

    def __init__(self, pools: Mapping[str, Any]) -> None:
        if set(pools) != {PoolName.KV, PoolName.MAMBA}:
            raise unknown_layout(f"its pools are {sorted(map(str, pools))}")
        self._pages, self._states = pools[PoolName.KV], pools[PoolName.MAMBA]
        if (
            self._pages.layout not in ("page_first", "page_first_direct")
            or self._pages.page_size != PAGE_TOKENS
        ):
            raise unknown_layout(f"{self._pages.layout} pages of {self._pages.page_size} tokens")
        if len(self._states.conv_buffer) != 1 or self._states.slot_state_buffers:
            raise unknown_layout("a state has more parts than a history and a matrix")
        self.dtypes = self._pages.dtype, self._states.conv_dtype, self._states.temporal_dtype

    def page(self, first_token: int) -> PageViews:
        rows = self._pages.kv_buffer
        if self._pages.layout == "page_first_direct":
            return rows[first_token // PAGE_TOKENS, :, :, 0].unbind(0)
        return rows[first_token : first_token + PAGE_TOKENS, :, 0].unbind(1)

    def slots(self, index: int) -> StateViews:
        history, state = (
            self._states.conv_buffer[0][index, :, 0],
            self._states.temporal_buffer[index, :, 0],
        )
        return list(zip(history, state, strict=True))
