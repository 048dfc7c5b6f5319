"""Describes vLLM's cache blocks to the tiered cache, and finds pages and snapshots in them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec, MLAAttentionSpec

from k3_plugin.cache.api import PAGE_TOKENS, Array, Layout, UnknownLayoutError, Views


def describe_blocks(config: KVCacheConfig, parallel: Any) -> tuple[list[Array], list[Array]]:
    """Return the arrays of a page and of a snapshot. The scheduler has specs, but no tensors."""
    groups = config.kv_cache_groups
    specs = [spec for g in groups for spec in (*g.kv_cache_specs.values(), *g.unprojected_specs)]
    mla = next((spec for spec in specs if isinstance(spec, MLAAttentionSpec)), None)
    kda = next((spec for spec in specs if isinstance(spec, MambaSpec)), None)
    if not mla or not kda or len(kda.shapes) != 2:
        raise UnknownLayoutError(f"its layers hold {mla} and {kda}")
    history_shape, (heads, values, keys) = kda.shapes
    history_rows = history_shape[1 if is_conv_state_dim_first() else 0]
    heads *= parallel.tensor_parallel_size
    rows = Array("rows", mla.dtype, (PAGE_TOKENS, mla.head_size))
    state = Array("state", kda.dtypes[1], (heads, values, keys), split_axis=0)
    history = Array("history", kda.dtypes[0], (history_rows, 3, heads, keys), split_axis=2)
    return [rows], [state, history]


def as_blocks(cache: Tensor, block_size: int) -> Tensor:
    """View an MLA cache as [blocks, block_size, width]. A backend may have cut each block up."""
    if cache.ndim == 4 and cache.shape[1] == 1 and block_size % PAGE_TOKENS == 0:
        pages, page_size = cache[:, 0], cache.shape[2]
        count, rest = divmod(block_size, page_size)
        adjacent = pages.stride(0) == page_size * pages.stride(1)
        if not rest and (count == 1 or (adjacent and len(pages) % count == 0)):
            return pages.view(-1, block_size, pages.shape[-1])
    raise UnknownLayoutError(f"an MLA cache of {list(cache.shape)} has {block_size}-token blocks")


class Blocks:
    """One worker's tensors. vLLM puts layers in groups, and gives a request blocks in each."""

    def __init__(
        self, groups: Any, modules: Any, caches: dict[str, Tensor], layout: Layout
    ) -> None:
        layers = sorted(
            (extract_layer_index(name), name, number)
            for number, group in enumerate(groups)
            for name in group.layer_names
            if name in caches and not name.endswith(".spare")
        )
        self.layers = range(layers[0][0], layers[-1][0] + 1)
        if [n for n, _, _ in layers] != list(self.layers) or self.layers.stop > layout.num_layers:
            raise UnknownLayoutError(f"its caches are {[name for _, name, _ in layers]}")
        self._rows, self._states, self._histories = [], [], []
        for layer, name, number in layers:
            spec = groups[number].kv_cache_specs[name]
            if isinstance(spec, MambaSpec) and layer in layout.kda_layers:
                history, state = modules[name].kv_cache
                history = history.mT if is_conv_state_dim_first() else history
                self._states.append((number, state))
                self._histories.append((number, history.unflatten(2, (3, state.shape[1], -1))))
            elif isinstance(spec, MLAAttentionSpec) and layer not in layout.kda_layers:
                self._rows.append((number, as_blocks(caches[name], groups[number].block_size)))
            else:
                raise UnknownLayoutError(f"{name} holds a {type(spec).__name__}")

    def page(self, blocks: Mapping[int, list[int]], index: int) -> Views:
        views = []
        for group, pool in self._rows:
            column, start = divmod(index * PAGE_TOKENS, pool.shape[1])
            views.append(pool[blocks[group][column], start : start + PAGE_TOKENS])
        return {"rows": views}

    def snapshot(self, blocks: Mapping[int, int]) -> Views:
        return {
            "state": [pool[blocks[group]] for group, pool in self._states],
            "history": [pool[blocks[group]] for group, pool in self._histories],
        }

    def zero_after(self, blocks: Mapping[int, list[int]], pages: int) -> None:
        """Zero the rest of the last restored block. vLLM does not, and its kernels may read it."""
        for group, pool in self._rows:
            column, start = divmod(pages * PAGE_TOKENS, pool.shape[1])
            if start:
                pool[blocks[group][column], start:].zero_()
