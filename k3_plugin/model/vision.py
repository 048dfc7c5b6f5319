"""Turns an image into token embeddings, with the vision tower (MoonViT) and its projector.

Every rank holds all of their weights, because the tower's 12 heads do not divide among 8 ranks.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_plugin.model.vision_config import MERGE, VisionConfig

Grid = tuple[int, int]  # rows and columns of patches

# Moonshot's code gives the tower's norms no ε. PyTorch then uses this one, in bf16 too.
TOWER_EPS = 2.0**-23
ROTARY_BASE = 10_000


class VisionTower:
    def __init__(
        self,
        config: VisionConfig,
        read: Callable[[str], Tensor],
        linear: Callable[[Tensor, Tensor], Tensor] = F.linear,
    ) -> None:
        self.config, self._linear = config, linear
        self.weights = {name.removesuffix(".weight"): read(name) for name in config.tensor_shapes()}

    def __call__(self, patches: Tensor, grid: Grid) -> Tensor:
        """Encodes one image's row-major patches [rows · columns, 3, P, P] into token embeddings.

        Each image runs alone, so its result cannot depend on the other images in a batch.
        """
        x = self._project("vision_tower.patch_embed.proj", patches.flatten(1))
        x = x + self._positions(grid).to(x.dtype)
        turns = _rotary_turns(grid, self.config.head_size, x.device)
        for layer in range(self.config.layers):
            block = f"vision_tower.encoder.blocks.{layer}"
            x = x + self._attend(block, self._norm(f"{block}.norm0", x), turns)
            inner = self._project(f"{block}.mlp.fc0", self._norm(f"{block}.norm1", x))
            x = x + self._project(f"{block}.mlp.fc1", F.gelu(inner, approximate="tanh"))
        x = self._norm("vision_tower.encoder.final_layernorm", x)

        squares = x.view(grid[0] // MERGE, MERGE, grid[1] // MERGE, MERGE, -1).transpose(1, 2)
        x = F.gelu(self._project("mm_projector.proj.0", squares.flatten(2).flatten(0, 1)))
        x = self._project("mm_projector.proj.2", x)
        return self._norm("mm_projector.post_norm", x, self.config.projector_eps)

    def _positions(self, grid: Grid) -> Tensor:
        table = self.weights["vision_tower.patch_embed.pos_emb"].float().permute(2, 0, 1)
        return F.interpolate(table[None], size=grid, mode="bilinear")[0].flatten(1).T

    def _attend(self, block: str, x: Tensor, turns: Tensor) -> Tensor:
        qkv = self._project(f"{block}.wqkv", x).unflatten(1, (3, self.config.heads, -1))
        pairs = torch.view_as_complex(qkv[:, :2].float().unflatten(-1, (-1, 2)))
        rotated = torch.view_as_real(pairs * turns[:, None, None]).flatten(-2)
        # Most CPUs have no bf16 products, and torch emulates them several times slower than fp32.
        dtype = torch.float32 if x.is_cpu else x.dtype
        q, k, v = (t.transpose(0, 1)[None].to(dtype) for t in (*rotated.unbind(1), qkv[:, 2]))
        heads = F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)
        return self._project(f"{block}.wo", heads.flatten(1).to(x.dtype))

    def _project(self, name: str, x: Tensor) -> Tensor:
        return self._linear(x, self.weights[name].flatten(1))

    def _norm(self, name: str, x: Tensor, eps: float = TOWER_EPS) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weights[name].float(), eps).to(x.dtype)


def _rotary_turns(grid: Grid, head_size: int, device: torch.device) -> Tensor:
    """Returns each patch's rotary factors. Even pairs encode its column, and odd pairs its row."""
    speeds = ROTARY_BASE ** -(torch.arange(0, head_size, 4, device=device) / head_size)
    patches = torch.arange(grid[0] * grid[1], device=device)
    places = torch.stack([patches % grid[1], patches // grid[1]], dim=1)
    angles = (speeds[:, None] * places[:, None, :]).flatten(1).float()
    return torch.polar(torch.ones_like(angles), angles)
