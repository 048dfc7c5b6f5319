"""Finds whether a checkpoint can see, and loads its tower."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from k3_plugin.checkpoint.folder import INDEX, open_shards, read_index, read_json
from k3_plugin.checkpoint.naming import VISION_PREFIXES
from k3_plugin.checkpoint.reader import check_tensor
from k3_plugin.errors import K3Error
from k3_plugin.model.stack import K3Model
from k3_plugin.model.vision_config import VisionConfig
from k3_plugin.chat.patches import SETTINGS_FILE, ImageSettings, normalize
from k3_plugin.model.vision import VisionTower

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


def why_blind(folder: Path, raw_config: Mapping[str, Any]) -> str | None:
    """Text does not need the tower, so a fault here only turns images off."""
    try:
        wanted = Vision.read(folder, raw_config).config.tensor_shapes()
    except K3Error as error:
        return str(error)
    stored = read_index(folder) if (folder / INDEX).exists() else open_shards(folder)
    missing = next((name for name in wanted if name not in stored), None)
    return missing and f"The checkpoint lacks tensor {missing}."


def load_image_encoder(folder: Path, config: VisionConfig, model: K3Model) -> ImageEncoder:
    """Maps a `Picture`'s patches and grid to its rows of the prompt.

    On a CPU the weights are mapped, so they take no memory until the first image.
    """
    shards = open_shards(folder, VISION_PREFIXES)
    for name, shape in config.tensor_shapes().items():
        check_tensor(shards[name], name, shape)
    mapped = model.device.type == "cpu" and model.kernels.name != "triton"

    def read(name: str) -> Tensor:
        stored = shards[name].tensor(name)
        usable = mapped and stored.dtype != torch.float16
        return stored if usable else stored.to(model.device, model.dtype)

    tower = VisionTower(config, read, model.kernels.linear)

    def encode(patches: Tensor, grid: Sequence[int]) -> Tensor:
        pixels = normalize(patches.to(model.device)).to(model.dtype)
        return tower(pixels, (int(grid[0]), int(grid[1])))

    return encode
