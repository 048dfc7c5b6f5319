"""The bytes of a model's weights and caches, before any host rounds them up."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3_plugin.cache.format.arrays import ITEM_BYTES
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.layout import STORED_IN_FP32, TensorSlice, tensor_slices
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.fields import Fields
from k3_plugin.model.parallel import GroupRank, Placement
from k3_plugin.model.step import kda_slot_shapes
from k3_plugin.model.vision_config import VisionConfig


class _FirstExpertOnly(Placement):
    """K3 has half a million tensors, but its experts are all alike."""

    @property
    def experts(self) -> GroupRank:
        return GroupRank(0, 2**31)


@dataclass(frozen=True)
class Footprint:
    config: K3Config
    dtype: str
    vision_values: int
    longest_context: int | None

    @classmethod
    def of(cls, model: str, dtype: str) -> "Footprint":
        raw = _read_config(model)
        config, outer = K3Config.from_dict(raw), Fields(raw)
        text = outer.section("text_config") if "text_config" in outer else outer
        vision = VisionConfig.from_dict(raw).tensor_shapes() if "vision_config" in outer else {}
        longest = text.optional_count("max_position_embeddings")
        return cls(config, dtype, sum(map(math.prod, vision.values())), longest)

    def weight_bytes(self, layers: range, tp: int = 1, ep: bool = False) -> int:
        """Of a stage's first rank, which holds the most where a size does not divide."""
        config, groups = self.config, tp if ep else 1
        experts = config.moe.experts // groups if config.moe else 0
        parts = tensor_slices(config, _FirstExpertOnly(layers, GroupRank(0, tp), groups))
        text = sum(
            self._part_bytes(name, part) * (experts if ".experts." in name else 1)
            for name, part in parts.items()
        )
        return text + (self.vision_values * ITEM_BYTES[self.dtype] if layers.start == 0 else 0)

    def state_bytes(self, tp: int = 1) -> int:
        """One sequence's KDA state and convolution history, in one layer on one rank."""
        history, state = kda_slot_shapes(self.config, tp)
        return math.prod(history) * ITEM_BYTES[self.dtype] + math.prod(state) * 4

    @property
    def token_bytes(self) -> int:
        """One token's row in one MLA layer. Every tensor rank holds all of it."""
        return self.config.mla.cache_width * ITEM_BYTES[self.dtype]

    def split(self, layers: range) -> tuple[list[int], list[int]]:
        """The KDA layers and the MLA layers among these."""
        kda = self.config.kda_layers
        return [n for n in layers if n in kda], [n for n in layers if n not in kda]

    def _part_bytes(self, name: str, part: TensorSlice) -> int:
        if part.packed:
            return part.held
        return part.held * (4 if name.endswith(STORED_IN_FP32) else ITEM_BYTES[self.dtype])


def _read_config(model: str) -> dict[str, Any]:
    if (path := Path(model)).exists():
        return read_json(path / "config.json" if path.is_dir() else path)

    from huggingface_hub import hf_hub_download

    try:
        return read_json(Path(hf_hub_download(model, "config.json")))
    except (OSError, ValueError) as error:
        raise K3Error(
            f"{model} is not a folder or a file, and the Hugging Face Hub did not supply its "
            f"config: {error}"
        ) from error
