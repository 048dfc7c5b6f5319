"""Checks a checkpoint's shards and tensors against its config, and loads none of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.index import open_shards
from k3_plugin.checkpoint.naming import VISION_PREFIXES
from k3_plugin.checkpoint.reader import check_tensor
from k3_plugin.checkpoint.shard import Shard
from k3_plugin.cli.probing.layerwise import Weights
from k3_plugin.cli.reporting.text import readable_size
from k3_plugin.errors import K3Error
from k3_plugin.model.vision_config import VisionConfig


def open_checked(folder: Path) -> tuple[Weights, str]:
    """Also says what was checked. Raises at the first fault."""
    weights, shards = Weights.open(folder), open_shards(folder)
    if any(name.startswith(VISION_PREFIXES) for name in shards):
        _check_vision(read_json(folder / "config.json"), shards)
    files = set(shards.values())
    size = readable_size(sum(shard.path.stat().st_size for shard in files))
    plural = "s" * (len(files) > 1)
    return weights, f"{len(shards):,} tensors in {len(files)} file{plural} ({size}) fit the config"


def _check_vision(raw: Mapping[str, Any], shards: Mapping[str, Shard]) -> None:
    for name, shape in VisionConfig.from_dict(raw).tensor_shapes().items():
        if name not in shards:
            raise K3Error(f"The checkpoint lacks tensor {name}. Fetch it again.")
        check_tensor(shards[name], name, shape)
