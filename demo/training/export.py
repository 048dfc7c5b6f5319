"""Writes a checkpoint folder in the released format."""

import base64
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from demo.training import mxfp4
from demo.training.settings import FILES
from demo.training.weights import PROBE, TEXT
from k3_plugin.chat.vocabulary import RANKS_FILE
from k3_plugin.checkpoint.folder import INDEX
from k3_plugin.checkpoint.layout import STORED_IN_FP32


def export(folder: Path, tensors: Mapping[str, Tensor], ranks: Mapping[bytes, int]) -> None:
    shards: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if name != PROBE:
            shards[_shard_of(name)] |= _stored(name, tensor.detach())

    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for number, shard in sorted(shards.items()):
        file = f"model-{number:05}-of-{len(shards):06}.safetensors"
        (folder / file).write_bytes(save(shard, {"format": "pt"}))
        weight_map |= dict.fromkeys(sorted(shard), file)
    size = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    for file, content in {**FILES, INDEX: index}.items():
        (folder / file).write_text(json.dumps(content, indent=2) + "\n")
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (folder / RANKS_FILE).write_bytes(b"".join(lines))


def _shard_of(name: str) -> int:
    """A file for each layer, then the embedding and head, the projector and the tower."""
    owner, _, rest = name.partition(".")
    if owner == "layers":
        return int(rest.partition(".")[0]) + 1
    return TEXT.num_layers + {"mm_projector": 2, "vision_tower": 3}.get(owner, 1)


def _stored(name: str, tensor: Tensor) -> dict[str, Tensor]:
    if name.startswith("lm_head."):
        name = f"language_model.{name}"
    elif not name.startswith(("mm_projector.", "vision_tower.")):
        name = f"language_model.model.{name}"
    if ".experts." in name:
        return dict(zip((f"{name}_packed", f"{name}_scale"), mxfp4.encode(tensor), strict=True))
    if name.endswith("A_log"):
        tensor = F.pad(tensor, (0, TEXT.kda.head_size - len(tensor)))
    return {name: tensor if name.endswith(STORED_IN_FP32) else tensor.to(torch.bfloat16)}
