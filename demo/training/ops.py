"""A differentiable kernel set for one packed batch.

The model's one MLA layer is its last, so from there on only the scored rows are computed. That
makes the cost of a document nearly linear in its length.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from demo.training.kda import chunked_kda
from k3_kernels.activation import Activation
from k3_kernels.attn_res import Sites
from k3_kernels.experts import Expert
from k3_kernels.kda import KdaInputs, KdaWeights
from k3_kernels.kernel_set import KernelSet, load_kernels
from k3_kernels.routing import Routing
from k3_kernels.routing.reference import route

_BALANCING_RATE = 5e-4


@dataclass(frozen=True)
class Packing:
    """Stands in for a host's `Step`. Training has no cache, so the ops are handed this instead."""

    sizes: list[int]  # each sequence's rows, with the padding that follows it
    scored: list[Tensor]  # each sequence's positions whose output is wanted
    rows: Tensor  # the same, as rows of the batch
    real: Tensor
    continues: Tensor
    # The ops fill these: each AttnRes site's output, and each sequence's [scored, heads, rows].
    mixes: list[Tensor] = field(default_factory=list)
    attention: list[Tensor] = field(default_factory=list)

    @property
    def sequences(self) -> Any:
        return self

    def kda_cache(self, layer: int) -> Any:
        return None

    def replay(self, layer: int) -> None:
        return None

    def mla_cache(self, layer: int) -> Any:
        return None


def training_kernels(packing: Packing) -> KernelSet:
    replaced: dict[str, Any] = {
        "activate": situ,
        "residual_stream": partial(_Stream, packing.rows, packing.mixes),
        "kda": _kda,
        "mla": _mla,
        "route": _route,
        "run_experts": _run_experts,
    }
    return replace(load_kernels("reference", torch.device("cpu")), **replaced)


def _kda(inputs: KdaInputs, weights: KdaWeights, cache: None, packing: Packing) -> Tensor:
    return chunked_kda(inputs, weights, packing.real, packing.continues)


def _mla(
    query: Tensor, latent: Tensor, kv_b: Tensor, gate: Tensor, cache: None, packing: Packing
) -> Tensor:
    rank = kv_b.shape[-1]
    nope = query.shape[-1] - (latent.shape[-1] - rank)
    query = query.index_select(0, packing.rows) * query.shape[-1] ** -0.5
    folded = torch.einsum("thn,hnl->thl", query[..., :nope], kv_b[:, :nope])
    queries = torch.cat([folded, query[..., nope:]], dim=-1).split(list(map(len, packing.scored)))

    attended = []
    for q, keys, scored in zip(queries, latent.split(packing.sizes), packing.scored, strict=True):
        future = torch.where(torch.arange(len(keys)) > scored[:, None, None], -torch.inf, 0)
        packing.attention.append((q @ keys.T + future).softmax(-1))
        attended.append(packing.attention[-1] @ keys[:, :rank])
    heads = torch.einsum("thl,hvl->thv", torch.cat(attended), kv_b[:, nope:])
    return heads.flatten(1) * torch.sigmoid(gate.index_select(0, packing.rows))


class _Situ(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
        # tanh(x) = 2σ(2x) - 1, and torch's sigmoid is much the faster.
        a = (gate * (2 / gate_cap)).sigmoid_().sub_(0.5).mul_(2 * gate_cap)
        b = (up * (2 / up_cap)).sigmoid_().sub_(0.5).mul_(2 * up_cap)
        opened = gate.sigmoid()
        ctx.save_for_backward(a, b, opened)
        ctx.caps = gate_cap, up_cap
        return (a * b).mul_(opened)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        a, b, opened = ctx.saved_tensors
        gate_cap, up_cap = ctx.caps
        grad = grad * opened
        slope = (a + 1).addcmul_(a, opened, value=-1).addcmul_(a, a, value=-(gate_cap**-2))
        to_up = (b * b).mul_(-(up_cap**-2)).add_(1).mul_(a).mul_(grad)
        return slope.mul_(b).mul_(grad), to_up, None, None


def situ(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return _Situ.apply(gate, up, activation.gate_cap, activation.up_cap)


def _route(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Also trains the bias, which has no gradient: it moves in favour of the idler experts."""
    ids, weights = route(logits, bias, routing)
    loads = ids.flatten().bincount(minlength=len(bias)).float()
    bias += _BALANCING_RATE * (1 - loads / loads.mean())
    return ids, weights


def _run_experts(
    x: Tensor, experts: list[Expert], ids: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    order = ids.flatten().argsort(stable=True)
    tokens = order // ids.shape[1]
    counts = ids.flatten().bincount(minlength=len(experts)).tolist()
    outputs = []
    for z, (gate, up, down) in zip(x.index_select(0, tokens).split(counts), experts, strict=True):
        inner = situ(F.linear(z, gate.values), F.linear(z, up.values), activation)
        outputs.append(F.linear(inner, down.values))
    weighted = torch.cat(outputs) * weights.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, tokens, weighted)


class _Stream:
    """AttnRes with nothing overwritten. A delta of only the scored rows drops the others."""

    def __init__(
        self, rows: Tensor, mixes: list[Tensor], sites: Sites, running_sum: Tensor, bank: Tensor
    ) -> None:
        self.rows, self.mixes, self.sites = rows, mixes, sites
        self.running_sum: Tensor | None = running_sum
        self.bank: list[tuple[Tensor, Tensor]] = []  # each entry, and 1 / its RMS

    def mix(self, site: int, delta: Tensor | None) -> Tensor:
        sites, total = self.sites, self.running_sum
        if delta is not None:
            if len(delta) < len(self.bank[0][0]):
                self.bank = [(self._scored(v), self._scored(scale)) for v, scale in self.bank]
                total = None if total is None else self._scored(total)
            total = delta if total is None else total + delta
        assert total is not None

        sources = [*self.bank, (total, self._inverse_rms(total))]
        scores = torch.stack([v @ sites.queries[site] * scale for v, scale in sources])
        shares = scores.softmax(0)[..., None].unbind()
        mixed = total * shares[-1]
        for (v, _), share in zip(self.bank, shares, strict=False):
            mixed = mixed + v * share

        self.running_sum = total
        if sites.appends[site]:
            self.bank, self.running_sum = sources, None
        self.mixes.append(mixed * self._inverse_rms(mixed)[:, None] * sites.norm_weights[site])
        return self.mixes[-1]

    def _scored(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.rows)

    def _inverse_rms(self, x: Tensor) -> Tensor:
        return torch.rsqrt((x * x).sum(-1) / x.shape[-1] + self.sites.eps)
