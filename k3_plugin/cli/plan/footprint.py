"""Counts the bytes of a model's weights and caches, before any host rounds them up."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download

from k3_plugin.checkpoint.draft import draft_shapes
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.foreign import refuse_gguf
from k3_plugin.checkpoint.layout import STORED_IN_FP32, TensorSlice
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.draft_config import DraftConfig
from k3_plugin.model.fields import Fields
from k3_plugin.model.parallel import GroupRank, Placement, check_degrees
from k3_plugin.model.step import kda_slot_shapes
from k3_plugin.model.vision_config import VisionConfig
from k3_plugin.serving.memory import counted_slices
from k3_plugin.serving.numerics import Numerics


class Footprint:
    def __init__(
        self, model: str, dtype: str, numerics: Numerics, drafts: int, draft: str | None
    ) -> None:
        raw, self.numerics = _read_config(model), numerics
        self.name = _name(model)
        self.config, outer = K3Config.from_dict(raw), Fields(raw)
        text = outer.section("text_config") if "text_config" in outer else outer
        self.longest_context = text.optional_count("max_position_embeddings")
        self.dtype, self.torch_dtype = dtype, getattr(torch, dtype)
        self._item_bytes = self.torch_dtype.itemsize
        self._cached_bytes = numerics.page_dtype(self.torch_dtype).itemsize
        # One token's row in one MLA layer. Every tensor rank holds all of it.
        self.token_bytes = self.config.mla.cache_width * self._cached_bytes
        vision = VisionConfig.from_dict(raw).tensor_shapes() if "vision_config" in outer else {}
        self._vision_values: int = sum(map(math.prod, vision.values()))

        self.draft_name, self.draft = draft and _name(draft), None
        if draft:
            self.draft = DraftConfig.from_dict(raw := _read_config(draft), self.config)
            drafts = drafts or Fields(raw, file="The draft's config.json").count("block_size")
        self.drafts = drafts
        self.verified_tokens = drafts + 1 if drafts else 0  # a step's drafts follow a real token

    def check_ranks(self, tp: int, ep: bool, pp: int = 1) -> None:
        check_degrees(self.config, tp, tp if ep else 1, pp)
        if self.drafts and pp > 1:
            raise K3Error("k3-plugin's model cannot combine drafts with --pp. Drop one of them.")
        if self.draft:
            self.draft.check_ranks(tp)

    @cache  # noqa: B019, as the command makes only one Footprint
    def weight_bytes(self, layers: range, tp: int = 1, ep: bool = False) -> int:
        """Counts the weights of a stage's first rank, which holds the most."""
        slices = counted_slices(self.config, Placement(layers, GroupRank(0, tp), tp if ep else 1))
        return (self._vision_values * self._item_bytes if layers.start == 0 else 0) + sum(
            count * self._tensor_bytes(name, taken) for name, taken, count in slices
        )

    def checkpoint_bytes(self) -> int:
        """Counts the weights on disk, if those that are not packed have the released dtypes."""
        slices = counted_slices(self.config)
        return 2 * self._vision_values + sum(
            count * taken.stored_bytes * (2 if name.endswith(STORED_IN_FP32) else 1)
            for name, taken, count in slices
        )

    def state_bytes(self, tp: int = 1) -> int:
        """Counts one sequence's KDA state and convolution history, in one layer on one rank."""
        history, state = kda_slot_shapes(self.config, tp)
        state_item_bytes = self.numerics.state_dtype.itemsize
        return math.prod(history) * self._item_bytes + math.prod(state) * state_item_bytes

    def replay_bytes(self, tp: int = 1) -> int:
        """Counts the KDA inputs that a sequence keeps while its drafts are verified, in one layer.

        Those are q, k, v and the decay, and one beta a head, for each verified token.
        """
        kda, tokens = self.config.kda, self.verified_tokens
        return tokens * (kda.heads // tp) * (4 * kda.head_size + 1) * self._item_bytes

    def draft_weight_bytes(self, tp: int) -> int:
        """Counts a DSpark draft's weights on one rank. Only its layers' projections are split."""
        if not self.draft:
            return 0
        values = 0
        for name, shape in draft_shapes(self.draft, self.config).items():
            shares = tp if "_proj" in name else 1
            if "k_proj" in name or "v_proj" in name:
                shares = min(tp, self.draft.kv_heads)
            values += math.prod(shape) // shares
        return values * self._item_bytes

    def draft_token_bytes(self, tp: int) -> int:
        """Counts one token's keys and values, in one layer of a DSpark draft on one rank."""
        if not self.draft:
            return 0
        return 2 * max(self.draft.kv_heads // tp, 1) * self.draft.head_size * self._cached_bytes

    @property
    def draft_layers(self) -> int:
        return self.draft.layers if self.draft else 0

    def count_layers(self, layers: range) -> tuple[int, int]:
        """Returns how many of these layers are KDA, and how many are MLA."""
        kda = len(self.config.kda_layers.intersection(layers))
        return kda, len(layers) - kda

    def _tensor_bytes(self, name: str, taken: TensorSlice) -> int:
        if taken.format:
            return taken.stored_bytes
        if rounded := self.numerics.rounded_bytes(name, taken):
            return rounded
        return taken.held * (4 if name.endswith(STORED_IN_FP32) else self._item_bytes)


def _name(model: str) -> str:
    """Returns what a host calls a model, which is never its config.json."""
    return str(Path(model).parent) if Path(model).is_file() else model


def _read_config(model: str) -> dict[str, Any]:
    refuse_gguf(model)
    if (path := Path(model)).exists():
        return read_json(path / "config.json" if path.is_dir() else path)
    try:
        return read_json(Path(hf_hub_download(model, "config.json")))
    except (OSError, ValueError) as error:
        problem = "is not a folder or a file, and the Hugging Face Hub did not supply its config"
        raise K3Error(f"{model} {problem}: {error}") from error
