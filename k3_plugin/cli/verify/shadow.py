"""Wraps the fast kernels, so that each call is repeated by its reference and the two are compared.

The model goes on with the fast result. No error carries over from one op to the next, so the first
op that disagrees is the one at fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.attn_res import Sites
from k3_kernels.cpu_options import quantize
from k3_kernels.indexer import Selection, Slots
from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kernel_set import KernelSet
from k3_kernels.linear import Weight
from k3_kernels.linear.rounded import Rounded, cut, decode, width_of
from k3_kernels.mla import MlaCache
from k3_kernels.routing import Routing
from k3_kernels.sequences import Sequences
from k3_plugin.cli.verify.ledger import BOUNDS, Ledger
from k3_plugin.cli.verify.recurrence import compare_with_recurrence
from k3_plugin.model.source import Source

# The reference takes about a second to unpack one of K3's experts, so a call checks only so many.
_MOST_EXPERTS = 8
# Scores this close are a tie, which either expert may win.
_TIE = 2e-6
# KDA runs again with q and k scaled by this, since only then does the ε in their norm count.
_FAINT = 2**-6
# The reference takes seconds to round one of K3's matrices, so it rounds only so many rows.
_MOST_ROUNDED_ROWS = 256

Op = Callable[..., Tensor]
Routes = tuple[Tensor, Tensor]  # each token's experts, and their weights


@dataclass(frozen=True)
class Shadow:
    fast: KernelSet
    reference: KernelSet
    ledger: Ledger
    integer_experts: bool = False  # whether both sets have been through that function

    def wrap(self, source: Source) -> Source:
        rounded = source.rounded and partial(self._round, source)
        return replace(source, kernels=self.kernels(), rounded=rounded)

    def kernels(self) -> KernelSet:
        fast, reference = self.fast, self.reference
        return replace(
            fast,
            linear=self._linear,
            linears=fast.linears and self._linears,
            rms_norm=partial(self._both, "rms_norm", fast.rms_norm, reference.rms_norm),
            activate=partial(self._both, "activate", fast.activate, reference.activate),
            residual_stream=partial(_Stream, self),
            kda=self._kda,
            mla=self._mla,
            select=self._select,
            route=self._route,
            pack_experts=self._pack_experts,
            run_experts=self._run_experts,
        )

    def _both(self, op: str, fast: Op, reference: Op, *args: Any, **kwargs: Any) -> Tensor:
        expected, out = reference(*args, **kwargs), fast(*args, **kwargs)
        self.ledger.compare(op, "the output", out, expected)
        return out

    def _linear(self, x: Tensor, weight: Weight, out_dtype: torch.dtype | None = None) -> Tensor:
        products = self.fast.linear, self.reference.linear
        return self._both(_product_name(weight), *products, x, weight, out_dtype)

    def _linears(self, x: Tensor, weights: Sequence[Weight]) -> Sequence[Tensor]:
        assert self.fast.linears
        outs = self.fast.linears(x, weights)
        for weight, out in zip(weights, outs, strict=True):
            expected = self.reference.linear(x, weight)
            self.ledger.compare(_product_name(weight), "the output", out, expected)
        return outs

    def _round(self, source: Source, name: str) -> Rounded | None:
        assert source.rounded
        if weight := source.rounded(name):
            rows = source.stored(name)[:_MOST_ROUNDED_ROWS]
            expected = decode(quantize(self.reference, rows, width_of(weight)))
            actual = decode(cut(weight, range(len(rows))))
            self.ledger.compare(_product_name(weight), f"the rounding of {name}", actual, expected)
        return weight

    def _kda(
        self, inputs: KdaInputs, weights: KdaWeights, cache: KdaCache, sequences: Sequences
    ) -> Tensor:
        faint = inputs._replace(q=inputs.q * _FAINT, k=inputs.k * _FAINT)
        spare = replace(cache, history=cache.history * _FAINT, state=cache.state.clone())
        out = self._compare_kda(inputs, weights, cache, sequences)
        self._compare_kda(faint, weights, spare, sequences)
        if sequences.num_decodes == 0:
            first = KdaInputs(*(part[next(sequences.spans()).tokens] for part in inputs))
            compare_with_recurrence(self.fast, first, weights, cache, self.ledger)
        return out

    def _compare_kda(
        self, inputs: KdaInputs, weights: KdaWeights, cache: KdaCache, sequences: Sequences
    ) -> Tensor:
        twin = replace(cache, history=cache.history.clone(), state=cache.state.clone())
        expected = self.reference.kda(inputs, weights, twin, sequences)
        out = self.fast.kda(inputs, weights, cache, sequences)
        slots, compare = cache.slots.long(), partial(self.ledger.compare, "kda")
        compare("the output", out, expected)
        compare("the state", cache.state[slots], twin.state[slots])
        compare("the convolution history", cache.history[slots], twin.history[slots])
        return out

    def _paged(self, op: str, inputs: Sequence[Any], cache: MlaCache, *rest: Any) -> Any:
        """Runs an op that writes MLA pages both ways, and compares what it wrote."""
        twin = replace(cache, pages=cache.pages.clone())
        expected = getattr(self.reference, op)(*inputs, twin, *rest)
        out = getattr(self.fast, op)(*inputs, cache, *rest)
        # Rows that were never written hold NaN.
        ours, theirs = (c.pages.flatten(0, 1).nan_to_num(0) for c in (cache, twin))
        self.ledger.compare(op, "the cache", ours, theirs)
        return out, expected

    def _mla(self, *arguments: Any) -> Tensor:
        *inputs, cache, sequences = arguments
        out, expected = self._paged("mla", inputs, cache, sequences)
        self.ledger.compare("mla", "the output", out, expected)
        return out

    def _select(self, query: Tensor, weights: Tensor, *arguments: Any) -> Selection:
        rows, cache, sequences, top_k = arguments
        out, expected = self._paged("select", (query, weights, rows), cache, sequences, top_k)
        keys = Slots.of(cache.pages).rows[:, 0, -query.shape[2] :].float()

        def scores(picked: Selection) -> Tensor:
            """Scores the picked tokens. Positions may rightly differ, where scores tie."""
            slots = F.pad(picked.slots, (0, top_k - picked.slots.shape[1])).long()
            products = keys[slots.clamp(0, len(keys) - 1)] @ query.float().mT
            each = (products.relu() * weights.float()[:, None]).sum(-1)
            counted = torch.arange(top_k, device=each.device) < picked.counts[:, None]
            return each.where(counted, 0).sort().values

        self.ledger.compare("select", "the choice of tokens", scores(out), scores(expected))
        if not out.counts.equal(expected.counts):
            self.ledger.fail("select", "it picks too many tokens, or too few")
        return out

    def _route(self, logits: Tensor, bias: Tensor, routing: Routing) -> Routes:
        chosen = self._compare_routes(logits, bias, routing)
        # Logits that all but cancel the bias, so that any rounding of it changes the choice.
        scores = 0.5 + bias.mean() - bias + 1e-3 * logits.mul(1e3).frac()
        self._compare_routes(scores.logit(1e-3), bias, routing)
        return chosen

    def _compare_routes(self, logits: Tensor, bias: Tensor, routing: Routing) -> Routes:
        both = [kernels.route(logits, bias, routing) for kernels in (self.fast, self.reference)]
        actual, expected = (torch.zeros_like(logits).scatter(1, i.long(), w) for i, w in both)
        biased = logits.sigmoid() + bias
        ours, best = (biased.gather(1, ids.long()).sort().values for ids, _ in both)
        tied = ((actual > 0) != (expected > 0)).any(1) & ((ours - best).abs() <= _TIE).all(1)
        actual[tied] = expected[tied]
        self.ledger.compare("route", "the choice of experts", actual, expected)
        return both[0]

    def _pack_experts(
        self, experts: Sequence[Any], device: torch.device, total: int | None = None
    ) -> Any:
        return self.fast.pack_experts(experts, device, total), experts

    def _run_experts(self, x: Tensor, experts: Any, ids: Tensor, *rest: Any) -> Tensor:
        packed, stored = experts
        out = sampled = self.fast.run_experts(x, packed, ids, *rest)
        used, loads = ids.unique(return_counts=True)
        if len(used) > _MOST_EXPERTS:
            # From the idlest to the busiest. Every kernel skips an id that it does not hold.
            ranks = torch.linspace(0, len(used) - 1, _MOST_EXPERTS, device=x.device).long()
            used = used[loads.argsort()[ranks]].sort().values
            ids = ids.where(torch.isin(ids, used), -1)
            sampled = self.fast.run_experts(x, packed, ids, *rest)
        few = self.reference.pack_experts([stored[n] for n in used.tolist()], x.device)
        renumbered = torch.searchsorted(used, ids).where(ids >= 0, -1)
        expected = self.reference.run_experts(x, few, renumbered, *rest)
        if self.integer_experts:
            # A hidden value that lies halfway between two of its 8-bit steps may take either.
            bound = BOUNDS[torch.bfloat16]
            self.ledger.compare("run_experts_int8", "the output", sampled, expected, bound)
        else:
            self.ledger.compare("run_experts", "the output", sampled, expected)
        return out


def _product_name(weight: Weight) -> str:
    return f"linear_{width_of(weight)}" if isinstance(weight, Rounded) else "linear"


class _Stream:
    def __init__(self, shadow: Shadow, sites: Sites, running_sum: Tensor, bank: Tensor) -> None:
        self.shadow, self.sites, self.running_sum, self.bank = shadow, sites, running_sum, bank
        self.fast = shadow.fast.residual_stream(sites, running_sum, bank)

    def mix(self, site: int, delta: Tensor | None) -> Tensor:
        running_sum, bank = self.running_sum.clone(), self.bank.clone()
        reference = self.shadow.reference.residual_stream(self.sites, running_sum, bank)
        expected, out = reference.mix(site, delta), self.fast.mix(site, delta)
        compare = partial(self.shadow.ledger.compare, "attn_res")
        compare("the output", out, expected)
        compare("the running sum", self.running_sum, running_sum)
        banked = self.sites.banked[site + 1]
        compare("the bank", self.bank[:, :banked], bank[:, :banked])
        return out
