"""Writes a K3 of toy widths, with random weights, for trying or timing a host."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from k3_plugin.checkpoint.layout import tensor_slices
from k3_plugin.model.config import K3Config

_TEXT: dict[str, Any] = {
    "model_type": "kimi_linear",
    "vocab_size": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "max_position_embeddings": 1024,
    "num_hidden_layers": 4,
    "attn_res_block_size": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "mla_use_nope": True,
    # Every token takes both experts, so that rounding cannot change the router's choice.
    "num_experts": 2,
    "num_experts_per_token": 2,
    "moe_intermediate_size": 32,
    "linear_attn_config": {
        "kda_layers": [1, 2, 3],
        "full_attn_layers": [4],
        "num_heads": 4,
        "head_dim": 16,
        "short_conv_kernel_size": 4,
    },
}


def tiny_config(**changes: Any) -> dict[str, Any]:
    kda = _TEXT["linear_attn_config"] | changes.get("linear_attn_config", {})
    return {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "text_config": _TEXT | changes | {"linear_attn_config": kda},
    }


def write_tiny_checkpoint(
    folder: Path, config: dict[str, Any], dtype: torch.dtype = torch.float32
) -> Path:
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, wanted in tensor_slices(K3Config.from_dict(config)).items():
        weight = torch.randn(wanted.shape, generator=generator) / wanted.shape[-1] ** 0.5
        if name.endswith("norm.weight"):
            weight += 1
        elif name.endswith("A_log"):
            weight -= 5  # a slow decay, so that a wrong state still shows many tokens later
        tensors[f"model.{name}"] = weight.to(dtype)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
