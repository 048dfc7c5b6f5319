"""Finds whether a checkpoint takes images, and loads its vision tower."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from k3_plugin.chat.patches import SETTINGS_FILE, ImageSettings, normalize
from k3_plugin.checkpoint.folder import INDEX, read_json
from k3_plugin.checkpoint.index import open_shards, read_index
from k3_plugin.checkpoint.naming import VISION_PREFIXES
from k3_plugin.checkpoint.reader import check_tensor
from k3_plugin.checkpoint.shard import Shard
from k3_plugin.errors import K3Error
from k3_plugin.model.stack import K3Model
from k3_plugin.model.vision import VisionTower
from k3_plugin.model.vision_config import VisionConfig

ImageEncoder = Callable[[Tensor, Sequence[int]], Tensor]


@dataclass(frozen=True)
class Vision:
    config: VisionConfig
    settings: ImageSettings

    @classmethod
    def read(cls, folder: Path, raw_config: Mapping[str, Any]) -> "Vision":
        config = VisionConfig.from_dict(raw_config)
        if not (folder / SETTINGS_FILE).exists():
            return cls(config, ImageSettings(config.patch_size))
        settings = ImageSettings.from_dict(read_json(folder / SETTINGS_FILE))
        if settings.patch_size != config.patch_size:
            raise K3Error(f"config.json and {SETTINGS_FILE} disagree on patch_size.")
        return cls(config, settings)


def vision_problem(folder: Path, raw_config: Mapping[str, Any]) -> str | None:
    """Says why a checkpoint cannot take images, or None if it can. It still serves text."""
    try:
        config = Vision.read(folder, raw_config).config
        index = read_index(folder) if (folder / INDEX).exists() else {}
        if all((folder / file).exists() for file in set(index.values())):
            open_tower(folder, config)
        else:  # a hub model, whose shards the workers will download
            _require_names(config, index)
    except K3Error as error:
        return str(error)
    return None


def load_image_encoder(folder: Path, config: VisionConfig, model: K3Model) -> ImageEncoder:
    """Returns the function that turns a `Picture`'s patches and grid into rows of the prompt.

    On a CPU the weights are mapped, so they take no memory until the first image.
    """
    shards = open_tower(folder, config)

    def read(name: str) -> Tensor:
        stored = shards[name].tensor(name)
        usable = model.maps_weights and stored.dtype != torch.float16
        return stored if usable else stored.to(model.device, model.dtype)

    tower = VisionTower(config, read, model.kernels.linear)

    def encode(patches: Tensor, grid: Sequence[int]) -> Tensor:
        pixels = normalize(patches.to(model.device)).to(model.dtype)
        return tower(pixels, (int(grid[0]), int(grid[1])))

    return encode


def open_tower(folder: Path, config: VisionConfig) -> dict[str, Shard]:
    shards = open_shards(folder, VISION_PREFIXES)
    _require_names(config, shards)
    for name, shape in config.tensor_shapes().items():
        check_tensor(shards[name], name, shape)
    return shards


def _require_names(config: VisionConfig, stored: Container[str]) -> None:
    if missing := [name for name in config.tensor_shapes() if name not in stored]:
        raise K3Error(f"The checkpoint lacks tensor {missing[0]}.")
