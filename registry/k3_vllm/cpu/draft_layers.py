"""The parts of vLLM's own DSpark model that need its compiled ops, in torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CacheConfig, VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, get_kv_quant_mode

from k3_kernels.mla.fp8 import as_stored
from k3_kernels.norm import reference
from k3_plugin.model.draft_attention import attend_block, first_visible
from k3_vllm.backends import MlaBackend
from k3_vllm.page_index import MlaPageManager


class DraftBackend(MlaBackend):
    """Has vLLM build a page table for the draft's layers, as it does for MLA."""

    @staticmethod
    def get_name() -> str:
        return "K3_PLUGIN_DRAFT"

    @classmethod
    def is_mla(cls) -> bool:
        return False


class DraftAttention(nn.Module, AttentionLayerBase):
    """Stands in for vLLM's `Attention`. It stores the context, and never a block's own rows."""

    kv_cache: Any  # bound by vLLM: [blocks, key heads, block size, a key and then a value]
    is_draft_layer = True
    causal: bool
    contexts: list[tuple[Tensor, int]]  # for each block, its pages and its context's length

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        cache_config: CacheConfig,
        per_layer_sliding_window: int | None,
        prefix: str,
        **_: Any,
    ) -> None:
        super().__init__()
        self.layer_name, self.window = prefix, per_layer_sliding_window
        self.head_size, self.num_kv_heads = head_size, num_kv_heads
        self.stored = cache_config.cache_dtype
        get_current_vllm_config().compilation_config.static_forward_context[prefix] = self

    @property
    def impl(self) -> "DraftAttention":
        """The object that vLLM's draft asks to store its context."""
        return self

    @property
    def pages(self) -> Tensor:
        pages = self.kv_cache.transpose(1, 2)  # vLLM holds fp8 as bytes
        return pages.view(torch.float8_e4m3fn) if pages.dtype == torch.uint8 else pages

    def get_attn_backend(self) -> type[DraftBackend]:
        return DraftBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        """Keeps every token, even under a window: vLLM's windows allow no hit inside a block."""
        return MlaPageManager.layer_config(
            AttentionSpec(
                block_size=vllm_config.cache_config.block_size,
                num_kv_heads=self.num_kv_heads,
                head_size=self.head_size,
                dtype=kv_cache_dtype_str_to_dtype(self.stored, vllm_config.model_config),
                kv_quant_mode=get_kv_quant_mode(self.stored),
            )
        )

    def locate(self, table: Tensor, rows: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the page and the offset of each position, in its row of a page table."""
        size = self.pages.shape[1]
        return table[rows, positions // size], positions % size

    def do_kv_cache_update(
        self, _: nn.Module, keys: Tensor, values: Tensor, __: Tensor, places: tuple[Tensor, Tensor]
    ) -> None:
        self.pages[places] = as_stored(torch.cat([keys, values], dim=-1), self.pages)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        size = len(queries) // len(self.contexts)
        queries, keys, values = (
            x.unflatten(1, (-1, self.head_size)) for x in (queries, keys, values)
        )
        blocks = queries.split(size), torch.cat([keys, values], dim=-1).split(size)
        attended = []
        for (table, past), query, own in zip(self.contexts, *blocks, strict=True):
            positions = torch.arange(first_visible(past, self.window), past)
            context = self.pages[self.locate(table[None], 0, positions)]
            keys, values = torch.cat([context.to(own.dtype), own]).chunk(2, dim=-1)
            attended.append(attend_block(query, keys, values, self.causal, self.window))
        return torch.cat(attended).flatten(1)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    """A weight with two axes has a row for each layer, which is the first axis of `x`."""
    out.copy_(reference.rms_norm(x, weight if weight.dim() == 1 else weight[:, None, None], eps))


def rotary_embedding(
    positions: Tensor, x: Tensor, _: None, head_size: int, table: Tensor, in_halves: bool
) -> None:
    rotate = RotaryEmbedding.forward_static
    x.copy_(rotate(positions, x, None, head_size, table.shape[1], table, in_halves)[0])


DRAFT_OPS: dict[str, Callable[..., Any]] = {op.__name__: op for op in (rms_norm, rotary_embedding)}
