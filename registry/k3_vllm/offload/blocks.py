"""Views of vLLM's cache blocks, as the pages and slots that records hold."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec, MLAAttentionSpec

from k3_plugin.cache.identify import cache_config
from k3_plugin.cache.pieces import PAGE_TOKENS
from k3_plugin.cache.tensors import PageViews, RankPart, StateViews, unknown_layout


class _Pool(NamedTuple):
    layer: int
    group: int
    tensors: tuple[Tensor, ...]


def as_blocks(cache: Tensor, block_size: int) -> Tensor:
    """[blocks, block_size, width], although a backend may see a block as several pages."""
    if cache.ndim == 4 and cache.shape[1] == 1 and block_size % PAGE_TOKENS == 0:
        pages, page_size = cache[:, 0], cache.shape[2]
        count, rest = divmod(block_size, page_size)
        adjacent = pages.stride(0) == page_size * pages.stride(1)
        if not rest and (count == 1 or (adjacent and len(pages) % count == 0)):
            return pages.view(-1, block_size, pages.shape[-1])
    raise unknown_layout(
        f"an MLA cache of shape {list(cache.shape)} for blocks of {block_size} tokens"
    )


class Blocks:
    def __init__(
        self,
        vllm_config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        registered: Mapping[str, Tensor],
    ) -> None:
        config = cache_config(vllm_config.model_config.hf_config.to_dict())
        modules = vllm_config.compilation_config.static_forward_context
        self._pages: list[_Pool] = []
        self._states: list[_Pool] = []
        for number, group in enumerate(kv_cache_config.kv_cache_groups):
            for name in group.layer_names:
                if name not in registered or name.endswith(".spare"):
                    continue
                layer, spec = extract_layer_index(name), group.kv_cache_specs[name]
                if (
                    isinstance(spec, MambaSpec)
                    and layer in config.kda_layers
                    and len(spec.shapes) == 2
                ):
                    history, state = modules[name].kv_cache
                    history = history.mT if is_conv_state_dim_first() else history
                    self._states.append(_Pool(layer, number, (history, state)))
                elif isinstance(spec, MLAAttentionSpec) and layer not in config.kda_layers:
                    self._pages.append(
                        _Pool(layer, number, (as_blocks(registered[name], group.block_size),))
                    )
                else:
                    raise unknown_layout(f"{name} holds a {type(spec).__name__}")
        for pools in (self._pages, self._states):
            pools.sort(key=lambda pool: pool.layer)

        layers = sorted(pool.layer for pool in self._pages + self._states)
        if layers != list(range(layers[0], layers[-1] + 1)) or layers[-1] >= config.num_layers:
            raise unknown_layout(f"its caches belong to layers {layers}")
        self.part = RankPart.of(
            config, layers, get_tp_group().rank_in_group, get_tp_group().world_size
        )
        self.device = next(iter(registered.values())).device

    def page(self, blocks: Mapping[int, list[int]], index: int) -> PageViews:
        views = []
        for _, group, (pool,) in self._pages:
            column, start = divmod(index * PAGE_TOKENS, pool.shape[1])
            views.append(pool[blocks[group][column], start : start + PAGE_TOKENS])
        return views

    def zero_after(self, blocks: Mapping[int, list[int]], pages: int) -> None:
        """vLLM does not zero a block that is loaded into, and its kernels may read all of it."""
        for _, group, (pool,) in self._pages:
            column, start = divmod(pages * PAGE_TOKENS, pool.shape[1])
            if start:
                pool[blocks[group][column], start:].zero_()

    def slots(self, blocks: Mapping[int, int]) -> StateViews:
        return [
            (history[blocks[group]], state[blocks[group]])
            for _, group, (history, state) in self._states
        ]
