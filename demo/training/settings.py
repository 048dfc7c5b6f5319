"""The checkpoint's JSON files, in the released model's spelling."""

from typing import Any

from k3_plugin.chat.vocabulary import MARKER_IDS

LEARNT_TOKENS = 2048
WIDTH = 64
CONTEXT = 8192

_MARKER_OFFSETS = {
    "[BOS]": 0,
    "[EOS]": 1,
    "<|end_of_msg|>": 2,
    "<|open|>": 3,
    "<|close|>": 4,
    "<|sep|>": 5,
    "[start_header_id]": 6,
    "[end_header_id]": 7,
    "[EOT]": 9,
    "<|media_begin|>": 18,
    "<|media_content|>": 19,
    "<|media_end|>": 20,
    "<|media_pad|>": 21,
    "<osagent_mode>": 65,
    "[UNK]": 254,
    "[PAD]": 255,
}
MARKERS = {marker: LEARNT_TOKENS + offset for marker, offset in _MARKER_OFFSETS.items()}
# These survive `skip_special_tokens`, because the hosts' parsers read them.
_TAGS = ("<|open|>", "<|close|>", "<|sep|>")
_ROLES = {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]", "unk_token": "[UNK]"}

_COMMON = {
    "bos_token_id": MARKERS["[BOS]"],
    "eos_token_id": MARKERS["<|end_of_msg|>"],
    "pad_token_id": MARKERS["[PAD]"],
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
}

_QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": "mxfp4-pack-quantized",
    "config_groups": {
        "group_0": {
            "format": "mxfp4-pack-quantized",
            "targets": ["Linear"],
            "weights": {
                "type": "float",
                "num_bits": 4,
                "strategy": "group",
                "group_size": 32,
                "symmetric": True,
                "dynamic": False,
                "scale_dtype": "torch.uint8",
            },
        }
    },
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        "re:.*lm_head.*",
        "re:.*vision_tower.*",
        "re:.*mm_projector.*",
    ],
}

_TEXT = {
    **_COMMON,
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "vocab_size": LEARNT_TOKENS + MARKER_IDS,
    "max_position_embeddings": CONTEXT,
    "hidden_size": WIDTH,
    "num_hidden_layers": 3,
    "attn_res_block_size": 2,
    "rms_norm_eps": 1e-5,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "linear_attn_config": {
        "kda_layers": [1, 2],
        "full_attn_layers": [3],
        "num_heads": 4,
        "head_dim": 16,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "first_k_dense_replace": 1,
    "intermediate_size": 128,
    "moe_layer_freq": 1,
    "num_experts": 8,
    "num_experts_per_token": 2,
    "num_shared_experts": 2,
    "moe_intermediate_size": 64,
    "routed_expert_hidden_size": 32,
    "latent_moe_use_norm": True,
    "moe_router_activation_func": "sigmoid",
    "moe_renormalize": True,
    "routed_scaling_factor": 1.0,
    "topk_method": "noaux_tc",
    "use_grouped_topk": True,
    "num_expert_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
    "quantization_config": _QUANTIZATION,
}

_VISION = {
    "patch_size": 14,
    "init_pos_emb_height": 8,
    "init_pos_emb_width": 8,
    "init_pos_emb_time": 4,
    "pos_emb_type": "divided_fixed",
    "pos_emb_interpolation_mode": "bilinear",
    "vt_num_hidden_layers": 1,
    "vt_num_attention_heads": 2,
    "vt_hidden_size": 32,
    "vt_intermediate_size": 64,
    "qkv_hidden_size": 32,
    "activation_func": "gelu_pytorch_tanh",
    "mlp_type": "mlp2",
    "norm_type": "rmsnorm",
    "attn_bias": False,
    "linear_bias": False,
    "patch_embed_proj_bias": False,
    "merge_kernel_size": [2, 2],
    "merge_type": "sd2_tpool",
    "mm_projector_type": "patchmergerv2",
    "mm_hidden_size": 32,
    "projector_hidden_act": "gelu",
    "projector_ln_eps": 1e-5,
    "text_hidden_size": WIDTH,
}

CONFIG: dict[str, Any] = {
    **_COMMON,
    "architectures": ["KimiK3ForConditionalGeneration"],
    "model_type": "kimi_k3",
    "image_placeholder": "<|kimi_image_placeholder|>",
    "media_placeholder_token_id": MARKERS["<|media_pad|>"],
    "text_config": _TEXT,
    "vision_config": _VISION,
}

PREPROCESSOR = {
    "media_proc_cfg": {
        "patch_size": 14,
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        # Larger pictures are shrunk to the sizes that the model was trained on.
        "in_patch_limit": 256,
        "patch_limit_on_one_side": 32,
        "fixed_output_tokens": None,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "transparent_bg_fill_stage": "after_resize",
        "transparent_bg_config": {
            "pattern": "chessboard",
            "chessboard_square_size": 8,
            "chessboard_square_on_top_left": True,
            "chessboard_white_value": 255,
            "chessboard_gray_value": 180,
        },
    }
}

_TOKENIZER = {
    "tokenizer_class": "TikTokenTokenizer",
    **_ROLES,
    "model_max_length": CONTEXT,
    "clean_up_tokenization_spaces": False,
    "additional_special_tokens": [m for m in MARKERS if m not in (*_TAGS, *_ROLES.values())],
    "added_tokens_decoder": {
        str(id_): {
            "content": marker,
            **dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word"), False),
            "special": marker not in _TAGS,
        }
        for marker, id_ in MARKERS.items()
    },
}

FILES = {
    "config.json": CONFIG,
    "generation_config.json": {
        "max_length": CONTEXT,
        "eos_token_id": MARKERS["<|end_of_msg|>"],
        "temperature": 0.0,
    },
    "preprocessor_config.json": PREPROCESSOR,
    "tokenizer_config.json": _TOKENIZER,
}
