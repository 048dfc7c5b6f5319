"""Runs the model with no host, for tests, benchmarks and checks on a bare GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from k3_kernels.kda import KdaCache
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences
from k3_plugin.checkpoint.folder import locate_readable, read_json
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.stack import K3Model
from k3_plugin.model.step import kda_slot_shapes
from k3_plugin.serving.choices import choose_kernels
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.settings import KernelChoice


def open_model(
    model: str | Path,
    dtype: torch.dtype = torch.bfloat16,
    kernels: KernelChoice = "auto",
    device: torch.device | str = "cpu",
    numerics: Numerics | None = None,
) -> K3Model:
    folder, device = locate_readable(model), torch.device(device)
    config = K3Config.from_dict(read_json(folder / "config.json"))
    chosen = choose_kernels(kernels, device).kernels
    return load_model(folder, config, chosen, device, dtype, numerics=numerics)


class Caches:
    """Holds the caches of a fixed number of sequences, one in each slot."""

    def __init__(
        self,
        model: K3Model,
        slots: int = 1,
        max_length: int = 1024,
        numerics: Numerics | None = None,
    ) -> None:
        numerics = numerics or Numerics()
        self.model = model
        self.max_length = max_length
        self.lengths = [0] * slots
        config = model.config

        def pool(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            # NaN makes any read of unwritten memory visible.
            return torch.full((slots, *shape), torch.nan, dtype=dtype, device=model.device)

        history, state = kda_slot_shapes(config, model.placement.tensor.ranks)
        kda_layers = config.kda_layers.intersection(model.placement.layers)
        self.history = {layer: pool(history, model.dtype) for layer in kda_layers}
        self.state = {layer: pool(state, numerics.state_dtype) for layer in kda_layers}
        self.pages = {
            layer: pool((max_length, config.mla.cache_width), numerics.page_dtype(model.dtype))
            for layer in model.placement.layers
            if layer not in kda_layers
        }

    def advance(self, counts: Mapping[int, int]) -> "StandaloneStep":
        """Returns the step that adds `counts[slot]` tokens to each slot."""
        past = [self.lengths[slot] for slot in counts]
        sequences = Sequences.of(list(counts.values()), past, self.model.device)
        if sequences.max_length > self.max_length:
            raise K3Error(f"A sequence of {sequences.max_length} tokens is past {self.max_length}.")
        for slot, count in counts.items():
            self.lengths[slot] += count
        slots = torch.tensor(list(counts), dtype=torch.int32, device=self.model.device)
        return StandaloneStep(self, sequences, slots)


@dataclass(frozen=True)
class StandaloneStep:
    caches: Caches
    sequences: Sequences
    slots: Tensor

    def kda_cache(self, layer: int) -> KdaCache:
        return KdaCache(self.caches.history[layer], self.caches.state[layer], self.slots)

    def replay(self, layer: int) -> None:
        return None

    def mla_cache(self, layer: int) -> MlaCache:
        return MlaCache(self.caches.pages[layer], self.slots[:, None])


def extend(caches: Caches, tokens: Mapping[int, Sequence[int]]) -> dict[int, Tensor]:
    """Feed tokens to some slots in one batch. Returns the logits after each token, by slot."""
    model = caches.model
    counts = {slot: len(ids) for slot, ids in tokens.items()}
    flat = torch.tensor([token for ids in tokens.values() for token in ids], device=model.device)
    hidden = model(model.embed(flat), caches.advance(counts))
    assert isinstance(hidden, Tensor), "a pipeline stage has no logits"
    return dict(zip(tokens, model.head(hidden).split(list(counts.values())), strict=True))
