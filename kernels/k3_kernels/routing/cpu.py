import torch
from torch import Tensor

from k3_kernels.cpu_runtime import launch, require
from k3_kernels.library import library_op
from k3_kernels.routing import Routing


def route(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    require("logits", logits, [None, None], [torch.float32])
    tokens, experts = logits.shape
    require("bias", bias, [experts], [torch.float32])
    groups, top_groups = routing.groups, routing.top_groups
    if not 1 <= routing.top_k <= experts:
        raise ValueError(f"top_k is {routing.top_k}, but there are {experts} experts")
    if min(groups, top_groups) < 1 or (
        top_groups < groups and (experts % groups or experts < 2 * groups)
    ):
        raise ValueError(f"{experts} experts cannot be cut to {top_groups} of {groups} groups")
    ids = logits.new_empty(tokens, routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(ids.shape)
    _route(ids, weights, logits, bias, groups, top_groups, routing.renormalize, routing.scale)
    return ids, weights


@library_op("cpu_route", mutates=("ids", "weights"))
def _route(
    ids: Tensor,
    weights: Tensor,
    logits: Tensor,
    bias: Tensor,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
) -> None:
    launch("route", ids, weights, logits, bias, groups, top_groups, renormalize, scale)
