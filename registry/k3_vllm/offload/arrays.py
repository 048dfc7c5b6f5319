"""Describes one of vLLM's attention caches as the tiered cache's arrays.

An array in a packing of vLLM's own is named after that packing, since the keys cover the names.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec

from k3_plugin.cache.api import PAGE_TOKENS, Array, UnknownLayoutError
from k3_vllm.offload.pools import as_runs


def describe(name: str, cache: Tensor, spec: Any, config: Any) -> list[tuple[Array, Tensor]]:
    """Return a layer's arrays, each with its memory as `as_runs` gives it."""
    if not isinstance(spec, AttentionSpec) or spec.tokens_per_state != 1 or spec.num_head_slots:
        raise UnknownLayoutError(f"{name} holds a {spec}")
    runs = as_runs(cache, spec.block_size)
    if name.endswith(".k_cache"):
        return _index_keys(runs, config)

    packing = ""
    if spec.state_content_bytes or spec.kv_quant_mode > KVQuantMode.FP8_PER_TENSOR:
        packing = f"vllm {getattr(spec, 'cache_dtype_str', spec.kv_quant_mode.name)} "
    elif runs.dtype == torch.uint8:  # plain fp8, which vLLM holds as bytes
        is_e5m2 = getattr(spec, "cache_dtype_str", config.cache_config.cache_dtype) == "fp8_e5m2"
        runs = runs.view(torch.float8_e5m2 if is_e5m2 else current_platform.fp8_dtype())
    heads, width = runs.shape[2], runs.shape[4]
    if isinstance(spec, MLAAttentionSpec) and heads == 1:
        return [(Array(f"{packing}rows", runs.dtype, (PAGE_TOKENS, width)), runs)]

    if not (speculation := config.speculative_config):  # only a draft has keys and values
        raise UnknownLayoutError(f"{name} holds a {spec}")
    all_heads = speculation.draft_model_config.get_total_num_kv_heads()
    is_copied = config.parallel_config.tensor_parallel_size > 1 and heads == all_heads > 1
    shape, split_axis = (all_heads, PAGE_TOKENS, width), None if is_copied else 0
    return [(Array(f"{packing}keys and values", runs.dtype, shape, split_axis), runs)]


def _index_keys(runs: Tensor, config: Any) -> list[tuple[Array, Tensor]]:
    """K3.1's indexer stores each 64 tokens as all of their keys, and then all of their scales."""
    if not current_platform.is_rocm():
        packing = "vllm"
    elif config.parallel_config.decode_context_parallel_size == 1:
        packing = "vllm rocm"  # whole pages are copied, so their tiling does not matter
    else:
        raise UnknownLayoutError("on ROCm, index keys are tiled, and ranks cannot share a page")
    size, width = config.model_config.hf_text_config.dsa_config.index_head_dim, runs.shape[-1]
    key_bytes = size if width > size else size // 2  # fp8 or fp4
    pages = runs.view(len(runs), -1, 1, PAGE_TOKENS * width)
    keys, scales = pages.split([PAGE_TOKENS * key_bytes, PAGE_TOKENS * (width - key_bytes)], -1)
    scale_name = "index mx scales" if mqa_logits_use_mx_scales() else "index scales"
    parts = {"index keys": keys, scale_name: scales}
    views = {name: part.unflatten(-1, (PAGE_TOKENS, -1)) for name, part in parts.items()}
    return [(Array(f"{packing} {n}", v.dtype, tuple(v.shape[3:])), v) for n, v in views.items()]
