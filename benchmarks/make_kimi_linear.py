"""Write a Kimi Linear with random weights, laid out as its AWQ build is: int4 experts, bf16 rest.

CONFIG is the released config.json, for which the files take 31 GB. The random numbers repeat, so
this takes about as long as the disk does. The output means nothing, but the work is the real one.

    python -m benchmarks.make_kimi_linear CONFIG FOLDER [--layers 8 --experts 32]
"""

import argparse
import json
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.make_slice import encode_header, random_bytes, stored_dtype
from k3_kernels.formats import Part
from k3_plugin.checkpoint.folder import INDEX, read_json
from k3_plugin.checkpoint.layout import stored_tensors, tensor_slices
from k3_plugin.model.config import K3Config

_POOL = 2**22


def in_int4(config: dict[str, Any]) -> dict[str, Any]:
    """Adds the build's `quantization_config`, which names every module that it leaves alone."""
    others = [
        _stored_name(name).removesuffix(".weight")
        for name in tensor_slices(K3Config.from_dict(config))
        if ("_proj" in name or "lm_head" in name) and ".experts." not in name
    ]
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    group = {
        "format": "pack-quantized",
        "targets": ["Linear"],
        "input_activations": None,
        "weights": weights | {"symmetric": True, "actorder": None, "observer": "mse"},
    }
    return config | {
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": "pack-quantized",
            "config_groups": {"group_0": group},
            "ignore": others,
        }
    }


def shrunk(config: dict[str, Any], layers: int, experts: int) -> dict[str, Any]:
    """Keeps the first layers, and as much of the vocabulary as leaves the head its share."""
    linear = config["linear_attn_config"]
    kept = {k: [n for n in linear[k] if n <= layers] for k in ("kda_layers", "full_attn_layers")}
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"] // 256 * 256
    ids = {f"{role}_token_id": id_ for id_, role in enumerate(("bos", "eos", "pad"))}
    sizes = {"num_hidden_layers": layers, "num_experts": experts, "vocab_size": vocabulary}
    return config | ids | sizes | {"linear_attn_config": linear | kept}


def write(folder: Path, config: dict[str, Any], shard_bytes: int = 5 * 10**9) -> int:
    shards: list[dict[str, Part]] = [{}]
    listed = stored_tensors(tensor_slices(K3Config.from_dict(config)))
    room, every = shard_bytes, {_stored_name(name): part for name, part in listed.items()}
    for name, part in every.items():
        if room <= 0:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = part
        room -= part.nbytes

    folder.mkdir(parents=True)
    rng, files, total = np.random.default_rng(0), {}, 0
    for number, parts in enumerate(shards, 1):
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        header, names, size = encode_header(
            {name: (stored_dtype(name, part), _shape(name, part)) for name, part in parts.items()}
        )
        with path.open("wb") as file:
            file.write(header)
            for name in names:
                file.write(_contents(rng, name, every))
        files |= dict.fromkeys(names, path.name)
        total += size
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": files})
    )
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return total


def _stored_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"


def _shape(name: str, part: Part) -> tuple[int, ...]:
    return (1, 1, *part.shape, 1) if name.endswith("A_log") else part.shape


def _contents(rng: np.random.Generator, name: str, parts: dict[str, Part]) -> Any:
    shape = parts[name].shape
    if name.endswith("_shape"):
        rows, words = parts[name.replace("_shape", "_packed")].shape
        return np.array([rows, 8 * words], np.int64)
    if len(shape) != 2:
        return random_bytes(rng, name, parts[name])
    if name.endswith("_packed"):
        pool = _codes()
    elif name.endswith("_scale"):
        pool = _bf16_normals(1 / (4.6 * math.sqrt(32 * shape[1])))  # 4.6 is a code's size
    else:
        pool = _bf16_normals(1 if "embed_tokens" in name else shape[1] ** -0.5)
    count = math.prod(shape)
    start = rng.integers(_POOL - count) if count < _POOL else 0
    return pool[start : start + count] if count < _POOL else np.resize(pool[1:], count)


@cache
def _codes() -> np.ndarray:
    return np.random.default_rng(1).integers(2**32, size=_POOL, dtype=np.uint32)


@cache
def _bf16_normals(size: float) -> np.ndarray:
    values = np.random.default_rng(2).standard_normal(_POOL, np.float32) * np.float32(size)
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="write a slice, with only the first layers")
    parser.add_argument("--experts", type=int, default=32, help="in each layer of a slice")
    args = parser.parse_args()
    config = read_json(args.config)
    config.pop("auto_map", None)  # which names code that is not written
    if args.layers:
        config = shrunk(config, args.layers, args.experts)
    print(f"{write(args.folder, in_int4(config)) / 1e9:.2f} GB in {args.folder}")


if __name__ == "__main__":
    main()
