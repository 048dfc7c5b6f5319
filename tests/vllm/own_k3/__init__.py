"""Runs vLLM's own K3 class, under its GPU model runner, with Triton's interpreter for a GPU.

Only dense layers run, in fp32. The few CUDA ops that it needs are restated in `ops.py`.
"""

import json
from dataclasses import replace

import torch
from safetensors.torch import save_file

from tests import checkpoints
from tests.vllm import plugins

OPTIONS = {
    "max_model_len": 384,
    "max_num_seqs": 2,
    "block_size": 256,  # as at K3's size, a short conversation stays inside one block
    "kv_cache_memory_bytes": 1 << 24,
    "enforce_eager": True,
    "language_model_only": True,
    "enable_prefix_caching": True,
    "worker_extension_cls": f"{__name__}.worker.Probe",
}


def environment(folder):
    entry_points = f"[vllm.platform_plugins]\nown = {__name__}:offer_platform"
    interpreted = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_KIMI_K3_GEMM_AR": "0"}
    unbound = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}  # or each rank would need a NUMA node
    return plugins.install(folder, "own", entry_points=entry_points) | interpreted | unbound


def offer_platform():
    """As on a GPU, the plugin leaves the model to vLLM and brings only its cache."""
    from k3_plugin.serving import choices

    choose = choices.choose
    choices.choose = lambda *args: replace(choose(*args), ours=False, reason="this is a test")
    return f"{__name__}.platform.OwnK3Platform"


def write_model(folder):
    """One KDA layer and one MLA layer, with K3's own head and latent sizes.

    It has no AttnRes, which keeps no cache and would take most of the interpreter's time.
    """
    config = checkpoints.read_config(
        checkpoints.WIDE, num_hidden_layers=2, first_k_dense_replace=2, attn_res_block_size=None
    )
    del config["text_config"]["quantization_config"]
    config["text_config"]["linear_attn_config"].update(kda_layers=[1], full_attn_layers=[2])
    return checkpoints.write(folder, config)


def write_draft(folder, **changes):
    """Returns the `speculative_config` of a small Qwen3 DSpark draft, with random weights."""
    config = {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "vocab_size": 512,
        "max_position_embeddings": 4096,
        "markov_rank": 8,
        "block_size": 3,
        "mask_token_id": 511,
        "target_layer_ids": [0, 1],
        "dflash_config": {"mask_token_id": 511, "target_layer_ids": [0, 1]},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file({"unused": torch.zeros(1)}, folder / "model.safetensors")
    return {
        "method": "dspark",
        "model": str(folder),
        "num_speculative_tokens": 3,
        "draft_load_config": {"load_format": "dummy"},
    }
