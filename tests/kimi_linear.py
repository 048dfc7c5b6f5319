"""A small random Kimi Linear, made and run by transformers."""

import json

import pytest
import torch

RELEASED_CONFIG = {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "vocab_size": 300,
    "bos_token_id": 297,
    "eos_token_id": 298,
    "pad_token_id": 299,
    "model_max_length": 2048,
    "num_hidden_layers": 5,
    "hidden_size": 48,
    "intermediate_size": 88,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "num_experts": 12,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
    "num_expert_group": 3,
    "topk_group": 2,
    "moe_renormalize": True,
    "routed_scaling_factor": 2.446,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "mla_use_nope": True,
    "q_lora_rank": None,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 4,
    "v_head_dim": 12,
    "linear_attn_config": {
        "kda_layers": [1, 2, 4],
        "full_attn_layers": [3, 5],
        "num_heads": 2,
        "head_dim": 24,
        "short_conv_kernel_size": 4,
    },
}


def save_random_model(folder, released_config=True, **changes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = RELEASED_CONFIG | changes
    settings = {k: v for k, v in config.items() if k != "model_type"}
    model = transformers.KimiLinearForCausalLM(transformers.KimiLinearConfig(**settings)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("dt_bias"):
            tensor.normal_(-2, 1)
        elif name.endswith(("A_log", "correction_bias")):
            tensor.normal_(0, 0.3)
        elif tensor.ndim == 1:
            tensor.normal_(1, 0.2)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    if released_config:
        (folder / "config.json").write_text(json.dumps(config))
    return model


@torch.no_grad()
def logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]
