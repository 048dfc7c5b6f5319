"""Write a slice of Kimi K3 at its real widths, with random weights, in the released format.

Four layers (three KDA, one MLA), 32 experts of which 16 are active, 8,192 token ids, no tokenizer
and no vision tower: 7.6 GB. Speed is measured on it, since the whole model is 1.56 TB.

    python -m benchmarks.make_slice FOLDER [--experts N]
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from k3_kernels.formats import Part
from k3_plugin.checkpoint.layout import STORED_IN_FP32, stored_tensors, tensor_slices
from k3_plugin.checkpoint.shard import DTYPE_NAMES, DTYPES
from k3_plugin.model.config import K3Config

TEMPLATE = Path(__file__).resolve().parents[1] / "tests/fixtures/tiny-k3-wide/config.json"
REAL_WIDTHS = {
    "hidden_size": 7168,
    "intermediate_size": 33792,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "num_experts_per_token": 16,
    "num_attention_heads": 96,
    "num_key_value_heads": 96,
    "q_lora_rank": 1536,
    "max_position_embeddings": 1 << 20,
}
ITEM_BYTES = {name: dtype.itemsize for name, dtype in DTYPES.items()}

Tensors = dict[str, tuple[str, tuple[int, ...]]]  # the dtype and shape of each


def slice_config(experts: int) -> dict[str, Any]:
    config = json.loads(TEMPLATE.read_text())
    text = config["text_config"]
    text.update(REAL_WIDTHS, num_hidden_layers=4, num_experts=experts, vocab_size=8192)
    text["linear_attn_config"].update(num_heads=96, kda_layers=[1, 2, 3], full_attn_layers=[4])
    return config


def stored_dtype(name: str, part: Part) -> str:
    return "F32" if name.endswith(STORED_IN_FP32) else DTYPE_NAMES[part.dtypes[0]]


def random_bytes(rng: np.random.Generator, name: str, part: Part) -> bytes:
    count = math.prod(part.shape)
    if stored_dtype(name, part) == "U8":
        low, high = (119, 122) if name.endswith("scale") else (0, 256)
        return rng.integers(low, high, count, dtype=np.uint8).tobytes()
    values = rng.standard_normal(count, dtype=np.float32)
    if name.endswith("A_log"):
        values = 0.3 + 0.4 * values
    elif name.endswith("dt_bias"):
        values -= 3.5
    elif name.endswith("correction_bias"):
        values *= 0.01
    elif len(part.shape) == 1:
        values = 1 + 0.1 * values
    elif "embed_tokens" not in name:
        values /= math.sqrt(count / part.shape[0])
    if stored_dtype(name, part) == "F32":
        return values.tobytes()
    return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()


def encode_header(tensors: Tensors) -> tuple[bytes, list[str], int]:
    """The start of a safetensors file, the order of the tensors after it, and their size."""
    # Wider types first keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: -ITEM_BYTES[tensors[name][0]])
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name in names:
        dtype, shape = tensors[name]
        start, size = size, size + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded, names, size


def write_slice(folder: Path, config: dict[str, Any], random: bool = True) -> int:
    """Returns the bytes of the weights. Unless they are `random`, the file is one hole."""
    parts = {
        f"language_model.{'' if name == 'lm_head.weight' else 'model.'}{name}": part
        for name, part in stored_tensors(tensor_slices(K3Config.from_dict(config))).items()
    }
    header, names, size = encode_header(
        {name: (stored_dtype(name, part), part.shape) for name, part in parts.items()}
    )
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header)
        for name in names if random else ():
            file.write(random_bytes(rng, name, parts[name]))
        file.truncate(len(header) + size)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--experts", type=int, default=32, help="a layer; each adds 53 MB in all")
    args = parser.parse_args()
    print(f"{write_slice(args.folder, slice_config(args.experts)) / 1e9:.2f} GB in {args.folder}")


if __name__ == "__main__":
    main()
