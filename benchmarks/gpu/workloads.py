"""Makes random inputs for each op, at the shapes that one tensor-parallel rank of K3 sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.packed import random_matrix
from k3_kernels.activation import Activation
from k3_kernels.attn_res import Sites
from k3_kernels.experts import Matrix
from k3_kernels.experts.triton import PackedExperts
from k3_kernels.formats import Format
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences

EPS = 1e-5
LOWER_BOUND = -5.0
SITU = Activation(4.0, 25.0)


@dataclass(frozen=True)
class Shapes:
    """The defaults are K3's."""

    layers: int = 93
    layers_per_block: int = 12
    width: int = 7168
    heads: int = 96
    head_size: int = 128
    taps: int = 4
    rank: int = 512
    rope: int = 64
    experts: int = 896
    top_k: int = 16
    expert_width: int = 3584
    expert_inner: int = 3072


class AttnResStep(NamedTuple):
    sites: Sites
    running_sum: Tensor
    bank: Tensor


class KdaStep(NamedTuple):
    inputs: KdaInputs
    weights: KdaWeights
    cache: KdaCache
    sequences: Sequences


class MlaStep(NamedTuple):
    query: Tensor
    latent: Tensor
    kv_b: Tensor
    gate: Tensor
    cache: MlaCache
    sequences: Sequences


class ExpertsStep(NamedTuple):
    x: Tensor
    experts: PackedExperts
    ids: Tensor
    weights: Tensor
    activation: Activation


@dataclass(frozen=True)
class Workloads:
    """Each method returns the arguments of one op."""

    shapes: Shapes
    device: torch.device
    dtype: torch.dtype = torch.bfloat16

    def activations(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def parameters(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def attn_res(self, tokens: int) -> AttnResStep:
        count, width = 2 * self.shapes.layers + 1, self.shapes.width
        period = 2 * self.shapes.layers_per_block
        sites = Sites(
            queries=self.parameters(count, width) * width**-0.5,
            norm_weights=1 + self.parameters(count, width) / 5,
            appends=tuple(site % period == 0 and site < count - 1 for site in range(count)),
            eps=EPS,
        )
        bank = self.activations(tokens, sites.banked[-1], width)
        return AttnResStep(sites, self.activations(tokens, width), bank)

    def kda(self, new: Sequence[int], past: int, ranks: int = 1) -> KdaStep:
        """Sequence b has slot b + 1, as vLLM's kernels take slot 0 for padding."""
        heads, size, taps = self.shapes.heads // ranks, self.shapes.head_size, self.shapes.taps
        tokens, width, slots = sum(new), heads * size, len(new) + 1
        q, k, v, decay, gate = (self.activations(tokens, width) for _ in range(5))
        weights = KdaWeights(
            conv=self.parameters(taps, 3 * width) / 2,
            a_log=self.parameters(heads) / 2,
            dt_bias=self.parameters(width) - 3,
            norm_weight=1 + self.parameters(size) / 5,
            lower_bound=LOWER_BOUND,
            eps=EPS,
        )
        cache = KdaCache(
            history=self.activations(slots, taps - 1, 3 * width),
            state=self.parameters(slots, heads, size, size) / 10,
            slots=torch.arange(1, slots, device=self.device, dtype=torch.int32),
        )
        inputs = KdaInputs(q, k, v, decay, self.activations(tokens, heads), gate)
        return KdaStep(inputs, weights, cache, Sequences.of(new, [past] * len(new), self.device))

    def mla(self, new: Sequence[int], past: int, page_size: int, ranks: int = 1) -> MlaStep:
        heads, size = self.shapes.heads // ranks, self.shapes.head_size
        tokens, rank, rope = sum(new), self.shapes.rank, self.shapes.rope
        pages = len(new) * -(-(past + max(new)) // page_size)
        table = torch.randperm(pages, dtype=torch.int32).view(len(new), -1).to(self.device)
        return MlaStep(
            query=self.activations(tokens, heads, size + rope),
            latent=self.activations(tokens, rank + rope),
            kv_b=self.activations(heads, 2 * size, rank) * rank**-0.5,
            gate=self.activations(tokens, heads * size),
            cache=MlaCache(self.activations(pages, page_size, rank + rope), table),
            sequences=Sequences.of(new, [past] * len(new), self.device),
        )

    def packed_experts(
        self, ranks: int = 1, dense: bool = False, format: Format = MXFP4
    ) -> PackedExperts:
        """Repeats one expert, which is enough to compile for."""
        count, width = self.shapes.experts, self.shapes.expert_width
        inner = self.shapes.expert_inner // ranks

        def stack(matrices: int, rows: int, columns: int) -> Matrix:
            if dense:
                return Matrix(self.activations(count, matrices * rows, columns) * columns**-0.5)
            # Any bytes are valid codes, so they are drawn straight into the kernel's layout.
            return self.packed_weight(format, rows, columns).map(
                lambda part: part.repeat(count, matrices, *[1] * (part.ndim - 1))
            )

        return PackedExperts(stack(2, inner, width), stack(1, width, inner), count)

    def packed_weight(self, format: Format, rows: int, columns: int) -> Matrix:
        return random_matrix(format, rows, columns).to(self.device)

    def experts(self, tokens: int, packed: PackedExperts) -> ExpertsStep:
        scores, ids = self.parameters(tokens, self.shapes.experts).topk(self.shapes.top_k)
        x = self.activations(tokens, self.shapes.expert_width)
        return ExpertsStep(x, packed, ids.int(), scores.softmax(1), SITU)
