"""Compares the ops that work on one row at a time with torch's own."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.workloads import EPS, SITU, Workloads
from k3_kernels.activation import reference as plain_activation
from k3_kernels.activation.triton import activate
from k3_kernels.norm.triton import rms_norm
from k3_kernels.routing import Routing
from k3_kernels.routing import reference as plain_routing
from k3_kernels.routing.triton import route


def norm(make: Workloads, tokens: int) -> Case:
    width = make.shapes.expert_width
    x, weight = make.activations(tokens, width), make.parameters(width)
    return Case(
        f"RMS norm, {tokens} tokens",
        lambda: Trial(partial(rms_norm, x, weight, EPS)),
        {"torch": lambda: Trial(partial(F.rms_norm, x, [width], weight.to(x.dtype), EPS))},
        bytes_moved=2 * x.nbytes,
    )


def activation(make: Workloads, tokens: int) -> Case:
    gate, up = make.activations(2, tokens, make.shapes.expert_inner)
    return Case(
        f"Activation, {tokens} tokens",
        lambda: Trial(partial(activate, gate, up, SITU)),
        {"torch": lambda: Trial(partial(plain_activation.activate, gate, up, SITU))},
        bytes_moved=3 * gate.nbytes,
    )


def routing(make: Workloads, tokens: int) -> Case:
    logits = make.parameters(tokens, make.shapes.experts)
    arguments = logits, make.parameters(make.shapes.experts) / 10, Routing(make.shapes.top_k)

    def by_expert(choices: tuple[Tensor, Tensor]) -> Tensor:
        ids, weights = choices
        return (logits * 0).scatter(1, ids.long(), weights)

    return Case(
        f"Routing, {tokens} tokens",
        lambda: Trial(partial(route, *arguments), by_expert),
        {"torch": lambda: Trial(partial(plain_routing.route, *arguments), by_expert)},
        in_graph=True,
    )
