"""Checkpoints that llmcompressor wrote or that are pruned, and what each must compute."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from tests import checkpoints
from tests.checkpoints import FIXTURES, PREFIX

WRITTEN = FIXTURES / "llmcompressor"
NAMES = ["k3-nvfp4", "k3-int4-zeros", "linear-gptq", "linear-gptq-reordered", "linear-nvfp4"]
# The experts that each of tiny-k3's layers keeps. The first layer is dense.
KEPT = [[], [0, 1, 2, 5, 7], [1, 3, 4], list(range(8)), [2, 3, 4, 6], *[[0, 1, 3, 4, 5, 6, 7]] * 4]


def decoded_copy(name, folder):
    """Writes the checkpoint in fp32, as compressed-tensors decodes it, under the released names."""
    config = json.loads((WRITTEN / name / "config.json").read_text())
    (group,) = config.pop("quantization_config")["config_groups"].values()
    config.get("text_config", {}).pop("quantization_config", None)
    tensors = load_file(WRITTEN / name / "model.safetensors")
    for module in [n.removesuffix(".weight_packed") for n in tensors if n.endswith("_packed")]:
        own = [n for n in tensors if n.startswith((f"{module}.weight", f"{module}.input"))]
        parts = {n.rpartition(".")[2]: tensors.pop(n) for n in own}
        for role, released in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
            module = re.sub(rf"(?<=\d\.){role}_proj$", released, module)
        tensors[f"{module}.weight"] = _decode(parts, group).contiguous()
    return checkpoints.write(folder, config, tensors)


def _decode(parts, group):
    """Its `decompress` rounds to bf16. Given wider scales, the same functions keep every bit."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
    from compressed_tensors.compressors.pack_quantized.helpers import (
        pack_to_int32,
        unpack_from_int32,
    )
    from compressed_tensors.quantization import QuantizationScheme, dequantize

    scheme = QuantizationScheme(targets=[], weights=group["weights"] | {"actorder": None})
    packed, scales = parts["weight_packed"], parts["weight_scale"].float()
    if (divisor := parts.get("weight_global_scale")) is not None:
        codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        return dequantize(codes, scales, args=scheme.weights, global_scale=divisor)

    # Version 0.20 no longer reads g_idx. Earlier ones sorted the columns by it, as this does.
    shape = parts["weight_shape"]
    order = parts.pop("weight_g_idx", torch.arange(shape[1])).argsort()
    packed = pack_to_int32(unpack_from_int32(packed, 4, shape)[:, order], 4)
    wider = parts | {"weight_packed": packed, "weight_scale": scales}
    if (zeros := parts.get("weight_zero_point")) is not None:
        # A spare row, since it fails to unpack a single one.
        wider["weight_zero_point"] = torch.cat([zeros, zeros[:1]])
    return PackedQuantizationCompressor.decompress(wider, scheme)["weight"][:, order.argsort()]


def pruned(folder, counts=None):
    """Writes tiny-k3 with only the experts in `KEPT`, numbered afresh."""
    tensors = {}
    for name, tensor in checkpoints.read_tensors().items():
        if found := re.search(r"layers\.(\d+)\.block_sparse_moe\.(gate\.|experts\.(\d+))", name):
            kept = KEPT[int(found[1])]
            if found[3] is None:
                tensor = tensor[kept]
            elif int(found[3]) in kept:
                name = name.replace(found[2], f"experts.{kept.index(int(found[3]))}")
            else:
                continue
        tensors[name] = tensor
    config = checkpoints.read_config(n_routed_experts_per_layer=counts or list(map(len, KEPT)))
    return checkpoints.write(folder, config, tensors)


def masked(folder):
    """Writes the whole of tiny-k3, with routers that never choose what `pruned` drops."""
    tensors = checkpoints.read_tensors()
    for layer in range(1, len(KEPT)):
        bias = tensors[f"{PREFIX}layers.{layer}.block_sparse_moe.gate.e_score_correction_bias"]
        bias[[expert for expert in range(8) if expert not in KEPT[layer]]] = -100
    return checkpoints.write(folder, tensors=tensors)


def with_twin(name, scratch):
    """Returns a checkpoint, and a plain one that must give the same output."""
    if name == "pruned":
        return pruned(scratch / name), masked(scratch / "masked")
    return WRITTEN / name, decoded_copy(name, scratch / f"{name}-decoded")
