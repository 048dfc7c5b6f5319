"""Runs a checkpoint with one layer in memory at a time, so that any size works on one device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from k3_kernels.attn_res import ResidualStream
from k3_kernels.kernel_set import KernelSet
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.layout import tensor_slices
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.model.attn_res import read_sites
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, Placement
from k3_plugin.model.source import Source
from k3_plugin.model.stack import K3Model
from k3_plugin.model.vocabulary import Embedding, Head
from k3_plugin.serving.standalone import Caches

Batch = Mapping[int, Sequence[int]]  # the tokens that one step adds to each slot


@dataclass
class _InFlight:
    counts: dict[int, int]
    stream: ResidualStream
    delta: Tensor | None = None


class Weights(NamedTuple):
    checkpoint: Checkpoint
    config: K3Config

    @classmethod
    def open(cls, folder: Path) -> "Weights":
        config = K3Config.from_dict(read_json(folder / "config.json"))
        return cls(Checkpoint(folder, config), config)

    def source(
        self, layers: range, kernels: KernelSet, device: torch.device, dtype: torch.dtype
    ) -> Source:
        placement = Placement(layers)
        parts = tensor_slices(self.config, placement)
        return Source(
            config=self.config,
            placement=placement,
            collectives=Collectives(),
            kernels=kernels,
            device=device,
            dtype=dtype,
            read=lambda name: self.checkpoint.read(name, parts[name]),
        )


class Layerwise:
    """Takes every step through a layer before the next layer is loaded.

    Call `run(load(n))` for each layer in order, then `finish`. Each step keeps one AttnRes stream
    from end to end, since the fast kernels share work among the sites of several layers.
    """

    def __init__(
        self,
        weights: Weights,
        steps: Sequence[Batch],
        kernels: KernelSet,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._weights, self._runtime = weights, (kernels, device, dtype)
        self._whole = weights.source(range(weights.config.num_layers), *self._runtime)
        sites, embed = read_sites(self._whole), Embedding(self._whole)
        self._steps = []
        for batch in steps:
            x = embed(torch.tensor([t for ids in batch.values() for t in ids], device=device))
            bank = x.new_empty(len(x), sites.banked[-1], x.shape[1])
            counts = {slot: len(ids) for slot, ids in batch.items()}
            self._steps.append(_InFlight(counts, kernels.residual_stream(sites, x, bank)))

    def load(self, layer: int) -> K3Model:
        return K3Model(self._weights.source(range(layer, layer + 1), *self._runtime))

    def run(self, stage: K3Model) -> None:
        ((attention, feed_forward),), site = stage.layers, 2 * stage.placement.layers.start
        slots = 1 + max(max(step.counts) for step in self._steps)
        caches = Caches(stage, slots, sum(max(step.counts.values()) for step in self._steps))
        for step in self._steps:
            delta = attention(step.stream.mix(site, step.delta), caches.advance(step.counts))
            step.delta = feed_forward(step.stream.mix(site + 1, delta))

    def finish(self, last_rows: int) -> Iterator[Tensor]:
        """For each step, the logits after its last few tokens."""
        head, site = Head(self._whole), 2 * self._weights.config.num_layers
        for step in self._steps:
            yield head(step.stream.mix(site, step.delta)[-last_rows:])
