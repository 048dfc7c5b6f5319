"""Resizes an image, fills its transparency and cuts it into patches, as Moonshot's code does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from k3_plugin.model.fields import Fields
from k3_plugin.model.vision_config import MERGE

SETTINGS_FILE = "preprocessor_config.json"

Size = tuple[int, int]  # width and height, in pixels


@dataclass(frozen=True)
class ImageSettings:
    """How images are resized and cut. The defaults are those of the released model."""

    patch_size: int = 14
    max_patches: int = 65536
    max_patches_a_side: int = 512
    square_size: int = 8
    square_shades: tuple[int, int] = (255, 180)  # the top left square's, then its neighbours'

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "ImageSettings":
        media = Fields(raw, file=SETTINGS_FILE).section("media_proc_cfg")
        board = media.section("transparent_bg_config")
        board.get("pattern")
        board.one_of("pattern", "chessboard")
        media.get("transparent_bg_fill_stage")
        media.one_of("transparent_bg_fill_stage", "after_resize")
        media.one_of("merge_kernel_size", MERGE)
        for name in ("image_mean", "image_std"):
            media.one_of(name, [0.5, 0.5, 0.5])
        if "fixed_output_tokens" in media:
            media.refuse("fixed_output_tokens", "is set, which is not supported")
        light, dark = (
            board.count(f"chessboard_{shade}_value", minimum=0) for shade in ("white", "gray")
        )
        starts_light = board.flag("chessboard_square_on_top_left", True)
        return cls(
            patch_size=media.count("patch_size"),
            max_patches=media.count("in_patch_limit"),
            max_patches_a_side=media.count("patch_limit_on_one_side"),
            square_size=board.count("chessboard_square_size"),
            square_shades=(light, dark) if starts_light else (dark, light),
        )

    def resized(self, size: Size) -> Size:
        width, height = size
        patches = max(1, width // self.patch_size) * max(1, height // self.patch_size)
        side = self.max_patches_a_side * self.patch_size
        scale = min(1.0, math.sqrt(self.max_patches / patches), side / width, side / height)
        return max(1, int(width * scale)), max(1, int(height * scale))

    def grid(self, size: Size) -> tuple[int, int]:
        """Counts the rows and columns of patches, once the image is resized and padded."""
        width, height = self.resized(size)
        token = MERGE * self.patch_size
        return MERGE * -(-height // token), MERGE * -(-width // token)

    def tokens(self, size: Size) -> int:
        return math.prod(self.grid(size)) // MERGE**2

    @property
    def most_tokens(self) -> int:
        """Bounds the tokens of any image. Padding adds at most MERGE patches to each side."""
        long, short = self.max_patches_a_side, self.max_patches / self.max_patches_a_side
        return math.ceil(min((long + MERGE) * (short + MERGE + 1), long * long) / MERGE**2)


def patchify(image: Image.Image, settings: ImageSettings) -> tuple[Tensor, tuple[int, int]]:
    """Returns the patches, row by row, as [patches, 3, P, P] from -1 to 1, and their grid."""
    patches, grid = cut_patches(image, settings)
    return normalize(patches), grid


def cut_patches(image: Image.Image, settings: ImageSettings) -> tuple[Tensor, tuple[int, int]]:
    """Does what `patchify` does, but keeps the pixels as bytes: less to hash and to send."""
    rows, columns = grid = settings.grid(image.size)
    side = settings.patch_size
    pixels = _opaque(image.resize(settings.resized(image.size), Image.Resampling.BICUBIC), settings)
    canvas = np.zeros((rows * side, columns * side, 3), np.uint8)
    canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
    squares = torch.from_numpy(canvas).view(rows, side, columns, side, 3)
    return squares.permute(0, 2, 4, 1, 3).reshape(-1, 3, side, side).contiguous(), grid


def normalize(patches: Tensor) -> Tensor:
    return (patches.float() / 255 - 0.5) * 2


def _opaque(image: Image.Image, settings: ImageSettings) -> np.ndarray:
    # An RGB image's transparent colour is ignored.
    if image.mode == "RGB" or not ("A" in image.getbands() or "transparency" in image.info):
        return np.asarray(image.convert("RGB"))
    pixels = np.asarray(image.convert("RGBA"))
    rows, columns = (np.arange(n, dtype=np.int32) // settings.square_size for n in pixels.shape[:2])
    board = np.array(settings.square_shades, np.uint8)[(rows[:, None] + columns) % 2, None]
    alpha = pixels[..., 3:].astype(np.float32) / 255
    return (alpha * pixels[..., :3] + (1 - alpha) * board).astype(np.uint8)
