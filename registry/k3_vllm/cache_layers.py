"""What each attention layer asks of vLLM's cache, in the layout of vLLM's own K3."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateDtypeCalculator,
    is_conv_state_dim_first,
)
from vllm.platforms import current_platform
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec, get_kv_quant_mode

from k3_kernels.kda import KdaCache
from k3_kernels.kda.replay import Replay
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences
from k3_plugin.model.config import K3Config
from k3_plugin.model.step import kda_slot_shapes
from k3_vllm.backends import SNAPSHOT_ALIGNMENT, DraftedKdaMetadata, KdaBackend, MlaBackend
from k3_vllm.page_index import MlaPageManager
from k3_vllm.replies import stop_on_boundaries

Shapes = tuple[tuple[int, ...], ...]


def kda_state_shapes(vllm_config: VllmConfig, config: K3Config) -> Shapes:
    history, state = kda_slot_shapes(config, vllm_config.parallel_config.tensor_parallel_size)
    return history[::-1] if is_conv_state_dim_first() else history, state


def kda_state_dtypes(vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
    cache = vllm_config.cache_config
    return MambaStateDtypeCalculator.kda_state_dtype(
        vllm_config.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    )


class KdaCacheLayer(nn.Module, MambaBase):
    kv_cache: Any  # bound by vLLM: the history and the state of every block
    mamba_type = MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, vllm_config: VllmConfig, config: K3Config, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix
        self._shapes = kda_state_shapes(vllm_config, config)
        self._dtypes = kda_state_dtypes(vllm_config)

    def get_attn_backend(self) -> type[KdaBackend]:
        return KdaBackend

    def get_state_shape(self) -> Shapes:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self._dtypes

    def get_cache_checkpoint_alignment(self) -> int:
        return SNAPSHOT_ALIGNMENT


class MlaCacheLayer(nn.Module, AttentionLayerBase):
    kv_cache: Any  # bound by vLLM: [blocks, 1, block size, row width]

    def __init__(self, vllm_config: VllmConfig, config: K3Config, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix
        self._width = config.mla.cache_width

    @property
    def pages(self) -> torch.Tensor:
        pages = self.kv_cache[:, 0]  # vLLM holds fp8 as bytes
        return pages.view(current_platform.fp8_dtype()) if pages.dtype == torch.uint8 else pages

    def get_attn_backend(self) -> type[MlaBackend]:
        return MlaBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        stored = vllm_config.cache_config.cache_dtype
        return MlaPageManager.layer_config(
            MLAAttentionSpec(
                block_size=vllm_config.cache_config.block_size,
                num_kv_heads=1,
                max_tp_shards=1,
                head_size=self._width,
                dtype=kv_cache_dtype_str_to_dtype(stored, vllm_config.model_config),
                cache_dtype_str=stored,
                kv_quant_mode=get_kv_quant_mode(stored),
            )
        )


CacheLayer = KdaCacheLayer | MlaCacheLayer


def declare_cache_layers(
    vllm_config: VllmConfig, config: K3Config, indices: range
) -> dict[int, CacheLayer]:
    declared = vllm_config.compilation_config.static_forward_context
    layers: dict[int, CacheLayer] = {}
    for index in indices:
        kind = KdaCacheLayer if index in config.kda_layers else MlaCacheLayer
        name = f"model.layers.{index}.self_attn"
        layers[index] = declared[name] = kind(vllm_config, config, name)

    stop_on_boundaries(vllm_config, vllm_config.cache_config.prefix_match_unit or 1)

    # vLLM sizes blocks from a stage's MLA layers and asserts that it has a state layer. A spare
    # cache of the kind that a stage lacks lets a pipeline be cut anywhere.
    for kind in (KdaCacheLayer, MlaCacheLayer):
        if not any(isinstance(layer, kind) for layer in layers.values()):
            name = f"model.layers.{indices.start}.spare"
            declared[name] = kind(vllm_config, config, name)
    return layers


@dataclass(frozen=True)
class VllmStep:
    """Joins each layer's cache with this step's metadata, as the model's `Step`."""

    layers: Mapping[int, CacheLayer]
    metadata: Mapping[str, Any]

    @property
    def sequences(self) -> Sequences:
        return next(iter(self.metadata.values())).sequences

    def kda_cache(self, layer: int) -> KdaCache:
        history, state = self.layers[layer].kv_cache
        step = self.metadata[self.layers[layer].prefix]
        if is_conv_state_dim_first():
            history = history.mT
        return KdaCache(history, state, step.slots, step.snapshot_after, step.snapshot_slots)

    def replay(self, layer: int) -> Replay | None:
        step = self.metadata[self.layers[layer].prefix]
        return step.replay if isinstance(step, DraftedKdaMetadata) else None

    def mla_cache(self, layer: int) -> MlaCache:
        step = self.metadata[self.layers[layer].prefix]
        return MlaCache(cast(MlaCacheLayer, self.layers[layer]).pages, step.page_table)
