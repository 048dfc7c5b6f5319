import torch
from torch import Tensor

from k3_kernels.routing import Routing


def route(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = torch.sigmoid(logits)
    biased = scores + bias
    if routing.top_groups < routing.groups:
        grouped = biased.unflatten(1, (routing.groups, -1))
        strength = grouped.topk(2).values.sum(-1)
        weakest = strength.topk(routing.groups - routing.top_groups, largest=False).indices
        grouped.scatter_(1, weakest[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf)

    ids = biased.topk(routing.top_k).indices
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids.int(), weights * routing.scale
