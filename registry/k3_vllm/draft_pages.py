"""Fits a draft's cache into the pages that vLLM sized for K3's own layers."""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayerConfig,
    MambaSpec,
    MLAAttentionSpec,
)

from k3_plugin.errors import K3Error

Layers = dict[str, KVCacheLayerConfig]


def fit_draft_pages(vllm_config: VllmConfig, layers: Layers) -> Layers:
    """Gives the draft's layers shorter blocks, as every layer's page must have one size.

    A published draft stores 3.6 times what an MLA layer does for a token, before ranks split it.
    """
    ours = (MLAAttentionSpec, MambaSpec)
    page = max(x.spec.page_size_bytes for x in layers.values() if isinstance(x.spec, ours))
    unit = vllm_config.cache_config.prefix_match_unit or 1
    return {
        name: x if isinstance(x.spec, ours) else replace(x, spec=_fitted(x.spec, page, unit))
        for name, x in layers.items()
    }


def _fitted(spec: AttentionSpec, page: int, unit: int) -> AttentionSpec:
    """Takes the longest block that fits, divides the model's, and ends where a hit may."""
    for tokens in range(spec.block_size, 0, -unit):
        shorter = replace(spec, block_size=tokens, page_size_padded=None)
        if spec.block_size % tokens == 0 and shorter.page_size_bytes <= page:
            return replace(shorter, page_size_padded=page)
    raise K3Error(
        f"{unit} tokens of the draft's cache do not fit in a page of {page} bytes. "
        "Raise --block-size."
    )
