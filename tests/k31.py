"""A tiny Kimi K3.1: tiny-k3's weights with seeded indexers, and what llama.cpp made of it."""

import json
from functools import cache

import numpy as np
import torch

from tests import checkpoints
from tests.checkpoints import FIXTURES, PREFIX, Golden

TOP_K = 40
NAMES = {"architectures": ["KimiK31ForConditionalGeneration"], "model_type": "kimi_k31"}


def as_k31(config, **dsa_changes):
    text = config["text_config"]
    text["dsa_config"] = {
        "dsa_layers": list(text["linear_attn_config"]["full_attn_layers"]),
        "index_topk": TOP_K,
        "index_head_dim": 24,
        "index_num_heads": 20,
        "index_rope_dim": 0,
        "index_k_norm_type": "layernorm",
        "indexer_use_fp8": False,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 1,
    } | dsa_changes
    return config | NAMES


def config(**dsa_changes):
    return as_k31(checkpoints.read_config(), **dsa_changes)


def tensors():
    """NumPy keeps this generator's stream fixed. `wk` is so small that the norm's ε counts."""
    generator, found = np.random.RandomState(31), checkpoints.read_tensors()
    for layer in (3, 7, 8):
        for name, shape, mean, spread in (
            ("wq_b.weight", (20 * 24, 48), 0, 0.15),
            ("wk.weight", (24, 64), 1e-4, 5e-4),
            ("weights_proj.weight", (20, 64), 0, 0.12),
            ("k_norm.weight", (24,), 1, 0.3),
            ("k_norm.bias", (24,), 0, 0.3),
        ):
            values = torch.from_numpy(generator.normal(mean, spread, shape))
            found[f"{PREFIX}layers.{layer}.self_attn.indexer.{name}"] = values.bfloat16()
    return found


def write(folder, **dsa_changes):
    return checkpoints.write(folder, config(**dsa_changes), tensors())


@cache
def recorded():
    """`best` and `logprobs` follow each of `tokens`, which go on greedily from `prompt_length`."""
    return json.loads((FIXTURES / "tiny-k31-golden.json").read_text())


def golden(length=None):
    """By default the whole prompt and its continuation; else a prefix and the one token after."""
    run = recorded()
    end, length = length, length or run["prompt_length"]
    answer = slice(length - 1, end)
    return Golden(run["tokens"][:length], run["best"][answer], run["logprobs"][answer])
