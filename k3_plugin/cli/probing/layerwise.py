"""Runs a checkpoint with one layer in memory at a time, so that any size works on one device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.checkpoint.rounded import Rounder
from k3_plugin.cli.reporting.text import progress
from k3_plugin.model.attn_res import read_sites
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, Placement
from k3_plugin.model.source import Source
from k3_plugin.model.stack import K3Model
from k3_plugin.model.vocabulary import Embedding, Head
from k3_plugin.serving.choices import Choices
from k3_plugin.serving.standalone import Caches

Batch = Mapping[int, Sequence[int]]  # the tokens that one step adds to each slot


def open_source(folder: Path, choices: Choices) -> Source:
    """Opens a checkpoint for an fp32 run, with the kernels and numerics that a server would use."""
    config = K3Config.from_dict(read_json(folder / "config.json"))
    checkpoint = Checkpoint(folder, config)
    slices, kernels = checkpoint.slices(), choices.selection.kernels
    rounder = Rounder(choices.numerics.projections, kernels, checkpoint.read, slices)
    return Source(
        config=config,
        placement=Placement(range(config.num_layers)),
        collectives=Collectives(),
        kernels=kernels,
        device=torch.device(choices.device_type),
        dtype=torch.float32,
        read=lambda name: checkpoint.read(name, slices[name]),
        rounded=rounder if choices.numerics.rounds_weights else None,
    )


def load_layer(source: Source, layer: int) -> K3Model:
    return K3Model(replace(source, placement=Placement(range(layer, layer + 1))))


def last_logits(source: Source, tokens: Sequence[int], rows: int) -> Tensor:
    """Runs one prompt through every layer, and returns the logits after its last `rows` tokens."""
    run = Layerwise(source, [{0: tokens}])
    for layer in progress(range(source.config.num_layers), "layers"):
        run.advance(layer)
    return run.finish(rows)[0]


class Layerwise:
    """Takes all the steps through one layer before it loads the next.

    Each step keeps one AttnRes stream throughout, as the fast kernels share work between layers.
    """

    def __init__(self, source: Source, steps: Sequence[Batch]) -> None:
        self.source = source
        self._counts = [{slot: len(ids) for slot, ids in batch.items()} for batch in steps]
        self._outputs: list[Tensor | None] = [None] * len(steps)  # of the latest layer
        self._streams = []
        sites, embed = read_sites(source), Embedding(source)
        for batch in steps:
            x = embed(torch.tensor([*chain(*batch.values())], device=source.device))
            bank = x.new_empty(len(x), sites.banked[-1], x.shape[1])
            self._streams.append(source.kernels.residual_stream(sites, x, bank))

    def advance(self, layer: int) -> None:
        stage = load_layer(self.source, layer)
        attention, feed_forward = stage.layers[0]
        slots = 1 + max(max(counts) for counts in self._counts)
        caches = Caches(stage, slots, sum(max(counts.values()) for counts in self._counts))
        for n, (stream, counts) in enumerate(zip(self._streams, self._counts, strict=True)):
            attended = attention(stream.mix(2 * layer, self._outputs[n]), caches.advance(counts))
            self._outputs[n] = feed_forward(stream.mix(2 * layer + 1, attended))

    def finish(self, rows: int) -> list[Tensor]:
        """Returns each step's logits after its last `rows` tokens."""
        head, site = Head(self.source), 2 * self.source.config.num_layers
        steps = zip(self._streams, self._outputs, strict=True)
        return [head(stream.mix(site, output)[-rows:]) for stream, output in steps]
