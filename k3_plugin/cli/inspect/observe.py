"""Runs a prompt through a checkpoint, with kernels that note what passes through them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from k3_kernels.attn_res import Sites
from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kda.reference import log_decay
from k3_kernels.kernel_set import KernelSet
from k3_kernels.norm.reference import rms_norm
from k3_kernels.routing import Routing
from k3_kernels.sequences import Sequences
from k3_plugin.cli.probing.layerwise import Layerwise, Weights
from k3_plugin.cli.reporting.text import progress
from k3_plugin.errors import K3Error

_LONGEST_SPAN = 1e9  # for a channel that does not decay at all


def observe(weights: Weights, tokens: Sequence[int], kernels: KernelSet) -> dict[str, Any]:
    config = weights.config
    if not tokens:
        raise K3Error("The prompt is empty.")
    if stray := [token for token in tokens if not 0 <= token < config.vocab_size]:
        raise K3Error(f"Token id {stray[0]} is not from 0 to {config.vocab_size - 1}.")

    notes = _Notes(kernels)
    run = Layerwise(weights, [{0: tokens}], notes.kernels(), torch.device("cpu"), torch.float32)
    for layer in progress(range(config.num_layers), "layers"):
        notes.layer = layer
        run.run(run.load(layer))
    notes.layer = None
    list(run.finish(last_rows=1))
    return {
        "tokens": list(tokens),
        "attn_res": notes.attn_res if config.residual_block_size else [],
        "kda": notes.kda,
        "experts": notes.experts,
    }


class _Notes:
    def __init__(self, inner: KernelSet) -> None:
        self.inner = inner
        self.layer: int | None = 0
        self.attn_res: list[dict[str, Any]] = []
        self.kda: list[dict[str, Any]] = []
        self.experts: list[dict[str, Any]] = []

    def kernels(self) -> KernelSet:
        stream = partial(_Stream, self)
        return replace(self.inner, residual_stream=stream, kda=self._kda, route=self._route)

    def numbers(self, values: Tensor) -> list[float]:
        if not values.isfinite().all():
            raise K3Error("The model's values are not finite. `k3 verify` finds the cause.")
        return [float(f"{value:.6g}") for value in values.tolist()]

    def _kda(
        self, inputs: KdaInputs, weights: KdaWeights, cache: KdaCache, sequences: Sequences
    ) -> Tensor:
        decay = log_decay(inputs.decay, weights)
        spans = decay.mean(0).abs().reciprocal().clamp(max=_LONGEST_SPAN)
        self.kda.append(
            {
                "layer": self.layer,
                "retention": self.numbers(decay.exp().mean((0, 2))),
                "median_span": self.numbers(spans.quantile(0.5, dim=1)),
                "longest_span": self.numbers(spans.amax(1)),
            }
        )
        return self.inner.kda(inputs, weights, cache, sequences)

    def _route(self, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        ids, weights = self.inner.route(logits, bias, routing)
        load = ids.flatten().bincount(minlength=len(bias))
        self.experts.append({"layer": self.layer, "load": load.tolist()})
        return ids, weights


class _Stream:
    def __init__(self, notes: _Notes, sites: Sites, running_sum: Tensor, bank: Tensor) -> None:
        self.notes, self.sites, self.running_sum, self.bank = notes, sites, running_sum, bank
        self.inner = notes.inner.residual_stream(sites, running_sum, bank)

    def mix(self, site: int, delta: Tensor | None) -> Tensor:
        """No kernel keeps its weights, so they are worked out again."""
        notes, sites = self.notes, self.sites
        latest = self.running_sum if delta is None else self.running_sum + delta
        sources = torch.cat([self.bank[:, : sites.banked[site]], latest[:, None]], dim=1)
        weights = rms_norm(sources, sites.queries[site], sites.eps).sum(-1).softmax(-1)
        name = "head" if notes.layer is None else ("attention", "feed_forward")[site % 2]
        notes.attn_res.append(
            {"layer": notes.layer, "site": name, "weights": notes.numbers(weights.mean(0))}
        )
        return self.inner.mix(site, delta)
