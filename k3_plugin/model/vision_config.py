"""Reads the vision tower's dimensions from config.json, and checks them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from k3_plugin.model.fields import Fields

MERGE = 2  # a token covers MERGE × MERGE patches

# Other values build the towers of other Kimi models.
_ARCHITECTURE = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "patch_embed_proj_bias": False,
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}


@dataclass(frozen=True)
class VisionConfig:
    layers: int
    width: int
    heads: int
    head_size: int
    inner_size: int
    patch_size: int
    position_grid: tuple[int, int]
    text_width: int
    projector_eps: float
    pad_token: int

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "VisionConfig":
        outer = Fields(raw)
        vision = outer.section("vision_config")
        for name, value in _ARCHITECTURE.items():
            vision.one_of(name, value)
        vision.one_of("merge_kernel_size", [MERGE, MERGE], (MERGE, MERGE))
        heads, attention = vision.count("vt_num_attention_heads"), vision.count("qkv_hidden_size")
        if attention % (4 * heads):
            vision.refuse("qkv_hidden_size", f"must give each of {heads} heads a multiple of 4")
        return cls(
            layers=vision.count("vt_num_hidden_layers"),
            width=vision.count("vt_hidden_size"),
            heads=heads,
            head_size=attention // heads,
            inner_size=vision.count("vt_intermediate_size"),
            patch_size=vision.count("patch_size"),
            position_grid=(vision.count("init_pos_emb_height"), vision.count("init_pos_emb_width")),
            text_width=outer.section("text_config").count("hidden_size"),
            projector_eps=vision.number("projector_ln_eps", 1e-5),
            pad_token=outer.count("media_placeholder_token_id", minimum=0),
        )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Lists the shape of each of the tower's tensors, by its name in the checkpoint."""
        width, attention = self.width, self.heads * self.head_size
        joined, patch = MERGE * MERGE * width, self.patch_size
        block = {
            "norm0": (width,),
            "wqkv": (3 * attention, width),
            "wo": (width, attention),
            "norm1": (width,),
            "mlp.fc0": (self.inner_size, width),
            "mlp.fc1": (width, self.inner_size),
        }
        shapes = {
            "vision_tower.patch_embed.proj": (width, 3, patch, patch),
            "vision_tower.patch_embed.pos_emb": (*self.position_grid, width),
            **{
                f"vision_tower.encoder.blocks.{layer}.{name}": shape
                for layer in range(self.layers)
                for name, shape in block.items()
            },
            "vision_tower.encoder.final_layernorm": (width,),
            "mm_projector.proj.0": (joined, joined),
            "mm_projector.proj.2": (self.text_width, joined),
            "mm_projector.post_norm": (self.text_width,),
        }
        return {f"{name}.weight": shape for name, shape in shapes.items()}
