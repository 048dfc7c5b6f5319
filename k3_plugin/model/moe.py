"""The feed-forward layers: a gated MLP, and a mixture of experts.

K3's routed experts work in a narrower "latent" width, and Kimi Linear's in the model's own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from k3_kernels.experts import EarlyRouter, Expert, Matrix, Paged
from k3_plugin.model.config import MoeConfig
from k3_plugin.model.source import Source


class Mlp:
    def __init__(self, source: Source) -> None:
        self.gate_and_up = source.linears("gate_proj", "up_proj")
        self.down = source.linear("down_proj")
        self.activate = source.kernels.activate
        self.activation = source.config.activation
        self.all_reduce = source.collectives.all_reduce

    def __call__(self, x: Tensor) -> Tensor:
        return self.all_reduce(self.partial_sum(x))

    def partial_sum(self, x: Tensor) -> Tensor:
        gate, up = self.gate_and_up(x)
        return self.down(self.activate(gate, up, self.activation))


class Moe:
    def __init__(self, source: Source, config: MoeConfig) -> None:
        self.config = config
        self.kernels = source.kernels
        self.activation = source.config.activation
        self.all_reduce = source.collectives.all_reduce
        self.sharded = source.placement.tensor.ranks > 1
        self.router = source.matrix("gate")
        self.router_bias = source.fp32("gate.e_score_correction_bias")
        self.shared = Mlp(source.under("shared_experts")) if config.shared_experts else None
        if config.latent_size:
            hidden_size = source.config.hidden_size
            self.to_latent = source.common_linear("routed_expert_down_proj", config.latent_size)
            self.from_latent = source.common_linear("routed_expert_up_proj", hidden_size)
        if config.latent_norm:
            self.latent_norm = source.norm("routed_expert_norm", source.config.eps)

        def matrix(expert: int, name: str) -> Matrix:
            return source.expert_matrix(f"experts.{expert}.{name}")

        held = source.placement.experts.share_of(config.experts)
        self.first_expert = held.start
        self.experts = self.kernels.pack_experts(
            [Expert(gate=matrix(e, "w1"), up=matrix(e, "w3"), down=matrix(e, "w2")) for e in held],
            source.device,
            config.experts,
        )
        self.read_ahead = self.experts.read_ahead if isinstance(self.experts, Paged) else None
        self.guess_next: Callable[[Tensor], None] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        config, kernels = self.config, self.kernels
        logits = kernels.linear(x, self.router, torch.float32)
        ids, weights = kernels.route(logits, self.router_bias, config.routing)
        if self.first_expert:
            ids = ids - self.first_expert
        if self.read_ahead:
            self.read_ahead(ids)  # the disk works while the dense products run
        if self.guess_next:
            self.guess_next(x)
        shared = self.shared.partial_sum(x) if self.shared else None
        z = self.to_latent(x) if config.latent_size else x
        routed = kernels.run_experts(z, self.experts, ids, weights, self.activation)

        if not config.latent_size:
            return self.all_reduce(routed if shared is None else routed + shared)

        # The norm needs the whole routed sum. One all-reduce adds up the shared experts' too.
        if shared is None:
            routed = self.all_reduce(routed)
        elif self.sharded:
            both = self.all_reduce(torch.cat([routed, shared], dim=1))
            routed, shared = both[:, : config.latent_size], both[:, config.latent_size :]
        routed = self.from_latent(self.latent_norm(routed) if config.latent_norm else routed)
        return routed if shared is None else routed + shared


def guess_ahead(layers: Sequence[Mlp | Moe], norm_weights: Tensor) -> None:
    """Has each layer guess the next one's experts, where those may have to come from disk.

    The inputs of two layers in a row are much alike, apart from the weights of their norms.
    """
    for (layer, norm), (after, next_norm) in pairwise(zip(layers, norm_weights, strict=True)):
        if isinstance(layer, Moe) and isinstance(after, Moe) and isinstance(after.experts, Paged):
            rescale = (next_norm / norm).nan_to_num(0, 0, 0)
            router = EarlyRouter(
                rescale, after.router, after.router_bias, after.config.routing, after.first_expert
            )
            layer.guess_next = partial(after.experts.guess, router=router)
