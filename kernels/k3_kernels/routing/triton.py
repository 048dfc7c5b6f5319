"""Routes each token on one warp, so that a round of top-k is a few shuffles and no barrier."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from k3_kernels.library import library_op
from k3_kernels.routing import Routing
from k3_kernels.triton_layout import Rows, rows


def route(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(len(logits), routing.top_k)
    ids = torch.empty_like(weights, dtype=torch.int32)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    _launch(
        ids, weights, logits, bias, routing.scale, routing.renormalize, groups, routing.top_groups
    )
    return ids, weights


@library_op("triton_route", mutates=("ids", "weights"))
def _launch(
    ids: Tensor,
    weights: Tensor,
    logits: Tensor,
    bias: Tensor,
    scale: float,
    renormalize: bool,
    groups: int,
    top_groups: int,
) -> None:
    (tokens, experts), top_k = logits.shape, ids.shape[1]
    _route[(tokens,)](
        ids=ids,
        weights=weights,
        logits=rows(logits),
        bias=bias,
        scale=scale,
        RENORMALIZE=renormalize,
        EXPERTS=experts,
        TOP_K=top_k,
        GROUPS=groups,
        TOP_GROUPS=top_groups,
        num_warps=1,
    )


@triton.jit
def _route(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: Rows,
    bias: tl.tensor,
    scale: tl.float32,
    RENORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = logits.base + token * logits.stride
    experts = tl.arange(0, next_power_of_2(EXPERTS))
    real = experts < EXPERTS
    biased = tl.sigmoid(tl.load(row + experts, real, 0.0)) + tl.load(bias + experts, real, 0.0)
    # -inf marks what cannot be picked. NaN ranks just above it, so the ids stay distinct.
    biased = tl.where(real, tl.where(biased > -1e30, biased, -1e30), -float("inf"))
    if GROUPS > 1:
        biased = _keep_best_groups(biased, experts // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS)

    ranks = tl.arange(0, next_power_of_2(TOP_K))
    chosen = tl.zeros(ranks.shape, tl.int32)
    for rank in range(TOP_K):
        best = tl.argmax(biased, 0)
        chosen = tl.where(ranks == rank, best, chosen)
        biased = tl.where(experts == best, -float("inf"), biased)

    scores = tl.sigmoid(tl.load(row + chosen, ranks < TOP_K, -float("inf")))
    if RENORMALIZE:
        scores /= tl.sum(scores) + 1e-20
    tl.store(ids + token * TOP_K + ranks, chosen, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, scores * scale, ranks < TOP_K)


@triton.jit
def _keep_best_groups(
    biased: tl.tensor, group_of: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    groups = tl.arange(0, next_power_of_2(GROUPS))
    members = tl.where(group_of[None, :] == groups[:, None], biased[None, :], -float("inf"))
    best, place = tl.max(members, 1, return_indices=True)
    others = tl.arange(0, biased.shape[0])[None, :] != place[:, None]
    strength = best + tl.max(tl.where(others, members, -float("inf")), 1)

    kept = tl.full(biased.shape, -float("inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        strongest = tl.argmax(strength, 0)
        kept = tl.where(group_of == strongest, biased, kept)
        strength = tl.where(groups == strongest, -float("inf"), strength)
    return kept
