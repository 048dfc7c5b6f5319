"""Translates a Kimi Linear config saved by transformers back into the released field names."""

from typing import Any

from k3_plugin.model.fields import Fields

_RELEASED_NAMES = {
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}


def in_released_spelling(text: Fields) -> Fields:
    if "linear_head_dim" not in text:
        return text

    def layers(field: str, kind: str) -> list[int]:
        return [index + 1 for index, name in enumerate(text.get(field)) if name == kind]

    dense = layers("mlp_layer_types", "dense")
    if dense != list(range(1, len(dense) + 1)):
        text.refuse("mlp_layer_types", "must list the dense layers first")
    derived: dict[str, Any] = {
        "kda_layers": layers("layer_types", "linear_attention"),
        "full_attn_layers": layers("layer_types", "full_attention"),
        "head_dim": text.count("linear_head_dim"),
        "num_heads": text.count("linear_num_heads"),
        "short_conv_kernel_size": text.count("linear_conv_kernel_dim"),
    }
    return Fields(
        {
            **text.values,
            **{ours: text.get(name) for name, ours in _RELEASED_NAMES.items() if name in text},
            "mla_use_nope": True,
            "first_k_dense_replace": len(dense),
            "linear_attn_config": derived | text.get("linear_attn_config", {}),
        },
        text.path,
    )
