"""Estimates a CPU's step from the weights that it multiplies, and those that it reads from disk.

Every expert is taken to be picked equally often. A model that favours some reads less.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from k3_plugin.checkpoint.rounded import width_for
from k3_plugin.cli.plan.rates import Kind, Product, Rates
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Placement
from k3_plugin.serving.memory import Weights, count_weights, counted_slices
from k3_plugin.serving.numerics import Numerics

# What a step costs with next to no weights, as `k3 bench --cases overhead` measures it.
_HOST_SECONDS, _LAYER_SECONDS = 2e-3, 1e-4
# KDA passes over its state four times a token, at about half a product's efficiency.
_KDA_PASSES = 8
# Linux's own work to evict pages and read others, from a paged prefill's system time on Zen 5.
_CORE_SECONDS_A_BYTE = 0.65e-9


class _Experts(NamedTuple):
    """One matrix of each of a layer's experts."""

    kind: Kind
    weights: int
    size: int
    experts: int
    top_k: int


class Step(NamedTuple):
    arithmetic: float  # seconds, before or after the experts are read
    overlapped: float  # seconds, while they are
    dense_bytes: float  # from disk
    expert_bytes: float

    def seconds(self, disk_speed: float, cores: int) -> float:
        def while_reading(arithmetic: float, size: float) -> float:
            return max(arithmetic + size * _CORE_SECONDS_A_BYTE / cores, size / disk_speed)

        dense = while_reading(self.arithmetic, self.dense_bytes)
        return dense + while_reading(self.overlapped, self.expert_bytes)


@dataclass(frozen=True)
class Workload:
    """A model in one mode, with `room` bytes of memory for its weights."""

    config: K3Config
    numerics: Numerics
    room: int

    @cached_property
    def weights(self) -> Weights:
        return count_weights(self.config, Placement(range(self.config.num_layers)), self.numerics)

    @property
    def holds_dense(self) -> bool:
        """If not, none counts as held: each is evicted just before the next token needs it."""
        return self.weights.dense <= self.room

    @property
    def held_experts(self) -> int:
        return max(0, min(self.weights.experts, self.room - self.weights.dense))

    def disk_bytes(self, tokens: int) -> tuple[float, float]:
        """Counts the dense and the expert bytes that a step reads from disk."""
        missing = 1 - self.held_experts / max(self.weights.experts, 1)
        picked = sum(n * e.size * _picked(e, tokens) for e, n in self._experts.items())
        return 0 if self.holds_dense else self.weights.dense, missing * picked

    def step(self, rates: Rates, tokens: int, sequences: int, context: int) -> Step:
        """Takes a step of `tokens` in all, each of which sees `context` earlier ones."""

        def seconds(product: Product) -> float:
            return rates.seconds(product, self.numerics)

        dense = {"head": 0.0, "overlapped": 0.0, "other": 0.0}
        for (role, kind), weights in self._dense.items():
            dense[role] += seconds(Product(kind, weights, sequences if role == "head" else tokens))
        experts = 0.0
        for matrix, layers in self._experts.items():
            picked = _picked(matrix, tokens)
            each = tokens * matrix.top_k / picked
            product = Product(matrix.kind, layers * picked * matrix.weights, round(each), True)
            experts += seconds(product) * (each / round(each) if each > 2 else 1)
        fixed = _HOST_SECONDS + self.config.num_layers * _LAYER_SECONDS
        attention = rates.attention_seconds(tokens * self._attention(context))
        arithmetic = fixed + attention + dense["head"] + dense["other"]
        return Step(arithmetic, dense["overlapped"] + experts, *self.disk_bytes(tokens))

    def _attention(self, context: int) -> int:
        """Counts one token's multiplications in all the layers."""
        kda, mla = self.config.kda, self.config.mla
        seen, ranking = context, 0
        if indexer := mla.indexer:
            seen, ranking = min(context, indexer.top_k), context * indexer.heads * indexer.head_size
        in_mla = seen * mla.heads * (2 * mla.latent_rank + mla.rope_size) + ranking
        in_kda = _KDA_PASSES * kda.heads * kda.head_size**2
        return self.config.num_mla_layers * in_mla + len(self.config.kda_layers) * in_kda

    @cached_property
    def _dense(self) -> Counter[tuple[str, Kind]]:
        head = "embed_tokens.weight" if self.config.tied_head else "lm_head.weight"
        weights: Counter[tuple[str, Kind]] = Counter()
        for name, part, _ in counted_slices(self.config):
            if self.config.moe_of(name) or (name == "embed_tokens.weight" and name != head):
                continue
            overlapped = "shared_experts" in name or "routed_expert_down_proj" in name
            role = "head" if name == head else "overlapped" if overlapped else "other"
            width = width_for(self.numerics.projections, name, part)
            weights[role, width or part.format or "bf16"] += part.held
        return weights

    @cached_property
    def _experts(self) -> Counter[_Experts]:
        return Counter(
            _Experts(
                part.format or "bf16",
                part.held,
                part.stored_bytes,
                count,
                moe.routing.top_k,
            )
            for name, part, count in counted_slices(self.config)
            if (moe := self.config.moe_of(name))
        )


def _picked(matrix: _Experts, tokens: int) -> float:
    """Counts the experts of a layer that at least one token picks."""
    return matrix.experts * (1 - (1 - matrix.top_k / matrix.experts) ** tokens)
