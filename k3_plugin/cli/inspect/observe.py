"""Runs a prompt through a checkpoint, with kernels that record what passes through them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from k3_kernels.attn_res import ResidualStream, Sites
from k3_kernels.kda import KdaInputs, KdaWeights
from k3_kernels.kda.reference import log_decay
from k3_kernels.kernel_set import KernelSet
from k3_kernels.norm.reference import rms_norm
from k3_kernels.routing import Routing
from k3_plugin.cli.probing.layerwise import last_logits
from k3_plugin.errors import K3Error
from k3_plugin.model.source import Source

_LONGEST_SPAN = 1e9  # for a channel that does not decay at all


def observe(source: Source, tokens: Sequence[int]) -> dict[str, Any]:
    config = source.config
    if not tokens:
        raise K3Error("The prompt is empty.")
    if stray := [token for token in tokens if not 0 <= token < config.vocab_size]:
        raise K3Error(f"Token id {stray[0]} is not from 0 to {config.vocab_size - 1}.")

    spy = _Recorder(source.kernels)
    kernels = replace(source.kernels, residual_stream=spy.open_stream, kda=spy.kda, route=spy.route)
    last_logits(replace(source, kernels=kernels), tokens, rows=1)
    if not config.residual_block_size:  # the model has a plain residual connection
        spy.seen["attn_res"] = []
    return {"tokens": list(tokens), **spy.seen}


class _Recorder:
    """Wraps three ops for a single forward pass. It is also that pass's AttnRes stream."""

    def __init__(self, kernels: KernelSet) -> None:
        self.kernels = kernels
        self.seen: dict[str, list[dict[str, Any]]] = {"attn_res": [], "kda": [], "experts": []}

    def open_stream(self, sites: Sites, running_sum: Tensor, bank: Tensor) -> ResidualStream:
        self.sites, self.running_sum, self.bank = sites, running_sum, bank
        self.stream = self.kernels.residual_stream(sites, running_sum, bank)
        return self

    def mix(self, site: int, delta: Tensor | None) -> Tensor:
        """Records a site's weights. It computes them again, as no kernel keeps them."""
        is_head = site == len(self.sites.queries) - 1
        self.layer = None if is_head else site // 2
        latest = self.running_sum if delta is None else self.running_sum + delta
        sources = torch.cat([self.bank[:, : self.sites.banked[site]], latest[:, None]], dim=1)
        weights = rms_norm(sources, self.sites.queries[site], self.sites.eps).sum(-1).softmax(-1)
        name = "head" if is_head else ("attention", "feed_forward")[site % 2]
        self._record("attn_res", site=name, weights=_numbers(weights.mean(0)))
        return self.stream.mix(site, delta)

    def kda(self, inputs: KdaInputs, weights: KdaWeights, *rest: Any) -> Tensor:
        decay = log_decay(inputs.decay, weights)
        spans = decay.mean(0).abs().reciprocal().clamp(max=_LONGEST_SPAN)
        retention = _numbers(decay.exp().mean((0, 2)))
        median, longest = _numbers(spans.quantile(0.5, dim=1)), _numbers(spans.amax(1))
        self._record("kda", retention=retention, median_span=median, longest_span=longest)
        return self.kernels.kda(inputs, weights, *rest)

    def route(self, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        ids, weights = self.kernels.route(logits, bias, routing)
        self._record("experts", load=ids.flatten().bincount(minlength=len(bias)).tolist())
        return ids, weights

    def _record(self, figure: str, **values: object) -> None:
        self.seen[figure].append({"layer": self.layer, **values})


def _numbers(values: Tensor) -> list[float]:
    if not values.isfinite().all():
        raise K3Error("The model's values are not finite. `k3 verify` finds the cause.")
    return [float(f"{value:.6g}") for value in values.tolist()]
