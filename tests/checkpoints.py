"""The two golden fixtures, and ways to write other small checkpoints."""

import json
import math
import struct
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from k3_plugin.checkpoint.layout import stored_tensors, tensor_slices
from k3_plugin.model.config import K3Config

FIXTURES = Path(__file__).parent / "fixtures"
TINY, WIDE = FIXTURES / "tiny-k3", FIXTURES / "tiny-k3-wide"
PREFIX = "language_model.model."

# No size is a power of two or one of K3's own, and no constant is K3's.
ODD = {
    "num_hidden_layers": 5,
    "attn_res_block_size": 3,
    "hidden_size": 72,
    "intermediate_size": 105,
    "vocab_size": 523,
    "rms_norm_eps": 3e-4,
    "activation_situ_beta": 1.7,
    "activation_situ_linear_beta": 2.5,
    "first_k_dense_replace": 2,
    "num_experts": 9,
    "num_experts_per_token": 5,
    "num_shared_experts": 3,
    "routed_scaling_factor": 1.3,
    "moe_intermediate_size": 96,
    "routed_expert_hidden_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "q_lora_rank": 27,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 6,
    "v_head_dim": 10,
    "linear_attn_config": {
        "kda_layers": [2, 3, 5],
        "full_attn_layers": [1, 4],
        "num_heads": 3,
        "head_dim": 20,
        "short_conv_kernel_size": 3,
        "gate_lower_bound": -2.5,
        "use_full_rank_gate": True,
    },
}
_MLX_SCHEME = {"group_size": 64, "bits": 4, "mode": "affine"}
MLX = {"quantization": _MLX_SCHEME, "quantization_config": _MLX_SCHEME}


class Golden(NamedTuple):
    prompt: list
    tokens: list
    logprobs: list  # of the first tokens; tiny-k3 records logits only for its prompt


@cache
def golden(fixture):
    if fixture == WIDE:
        cases = json.loads((WIDE / "golden.json").read_text()).values()
        return [Golden(case["prompt"], case["greedy"], case["logprobs"]) for case in cases]
    tensors = load_file(TINY / "golden.safetensors")
    prompt, logprobs = tensors["input_ids"].tolist(), tensors["logits"].log_softmax(-1)
    whole = Golden(prompt, tensors["greedy_continuation"].tolist(), [float(logprobs[-1].max())])
    best = logprobs.max(-1)
    return [whole] + [
        Golden(prompt[:n], [int(best.indices[n - 1])], [float(best.values[n - 1])])
        for n in (1, 33, 64)
    ]


def read_config(folder=TINY, **text_changes):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"].update(text_changes)
    return config


def read_tensors(folder=TINY):
    return load_file(folder / "model.safetensors")


def random_tensors(config):
    generator = torch.Generator().manual_seed(0)

    def make(name, part):
        if torch.uint8 in part.dtypes:
            low, high = (121, 124) if name.endswith("scale") else (0, 256)
            return torch.randint(low, high, part.shape, dtype=torch.uint8, generator=generator)
        values = torch.randn(part.shape, generator=generator)
        if name.endswith(("A_log", "correction_bias", "conv1d.weight")):
            return values / 2
        if name.endswith("dt_bias"):
            return values - 3
        if len(part.shape) == 1:
            return (1 + values / 5).bfloat16()
        return (values / (1 if "embed" in name else math.sqrt(part.shape[1]))).bfloat16()

    return {
        ("language_model." if name == "lm_head.weight" else PREFIX) + name: make(name, part)
        for name, part in stored_tensors(tensor_slices(K3Config.from_dict(config))).items()
    }


def write(folder, config=None, tensors=None, shards=1):
    """By default, tiny-k3. A config alone gets random weights."""
    if tensors is None:
        tensors = read_tensors() if config is None else random_tensors(config)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or read_config(), indent=2))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    weight_map = {}
    for index in range(shards):
        file = f"model-{index + 1:05}-of-{shards:06}.safetensors"
        part = dict(list(tensors.items())[index::shards])
        save_file(part, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(part, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def write_gguf(path, architecture="kimi-k3"):
    """The start of a GGUF file: its version, no tensors, and one string."""
    key, value = (
        struct.pack("<Q", len(s)) + s.encode() for s in ("general.architecture", architecture)
    )
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + key + struct.pack("<I", 8) + value)
    return path


def write_hub_cache(cache_dir, name, source):
    """Lay a folder out as huggingface_hub caches it: a snapshot of links to blobs."""
    repository, commit = cache_dir / f"models--{name.replace('/', '--')}", "c0ffee00" * 5
    snapshot = repository / "snapshots" / commit
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for index, file in enumerate(source.iterdir()):
        (repository / "blobs" / f"{index:064}").write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{index:064}")
    return snapshot


def resave_as_notepad(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def write_larger_than_memory(folder: Path) -> Path:
    """Writes terabytes of experts as one hole in a file. It can be opened, but not run."""
    from benchmarks.make_slice import write_slice

    config = read_config(moe_intermediate_size=2**29, num_shared_experts=0)
    write_slice(folder, config, random=False)
    return folder
