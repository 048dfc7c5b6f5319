"""KDA over packed sequences, a chunk at a time, in products that autograd can follow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.kda import QK_NORM_EPS, KdaInputs, KdaWeights
from k3_kernels.kda.reference import log_decay
from k3_kernels.norm.reference import rms_norm

# Decays are taken from a chunk's middle, and 16 steps at the bound of -5 just fit in fp32.
CHUNK = 32


def chunked_kda(inputs: KdaInputs, weights: KdaWeights, real: Tensor, continues: Tensor) -> Tensor:
    """Each sequence starts a chunk, after enough padding to clear the convolution.

    `real` [T, 1] is 0 at padding, and `continues` [T / CHUNK] is 0 where a sequence starts.
    """
    heads, taps = len(weights.a_log), len(weights.conv)

    def chunks(x: Tensor) -> Tensor:
        return x.reshape(len(continues), CHUNK, heads, -1).transpose(1, 2).contiguous()

    def convolve(x: Tensor, conv: Tensor) -> Tensor:
        return chunks(F.silu(Convolution.apply(F.pad(x * real, (0, 0, taps - 1, 0)), conv)))

    q, k, v = map(convolve, inputs[:3], weights.conv.chunk(3, dim=1))
    q, k = _unit(q, q.shape[-1] ** -0.5), _unit(k, 1)
    beta = chunks(torch.sigmoid(inputs.beta))
    decay = chunks(log_decay(inputs.decay, weights)).cumsum(2)

    middle = decay[:, :, CHUNK // 2 - 1 : CHUNK // 2]
    fall, rise, to_middle = (decay - middle).exp(), (middle - decay).exp(), middle.exp()
    reader, eraser, writer = q * fall, k * beta * fall, k * rise

    # What a token writes depends on the chunk's earlier writes, and on the state before the chunk.
    solved = torch.linalg.solve_triangular(
        (eraser @ writer.mT).tril(-1),
        torch.cat([v * beta, eraser * to_middle], dim=-1),
        upper=False,
        unitriangular=True,
    )
    sizes = [v.shape[-1], k.shape[-1]]
    added, removed = ((writer * fall[:, :, -1:]).mT @ solved).split(sizes, dim=-1)
    kept = torch.diag_embed(decay[:, :, -1].exp()) - removed

    state = torch.zeros_like(added[0])
    states = []
    for goes_on, keep, add in zip(continues.tolist(), kept.unbind(), added.unbind(), strict=True):
        states.append(state if goes_on else torch.zeros_like(state))
        state = torch.baddbmm(add, keep, states[-1])
    before = torch.stack(states)

    fresh, erased = solved.split(sizes, dim=-1)
    out = (reader * to_middle) @ before + (reader @ writer.mT).tril() @ (fresh - erased @ before)
    normed = rms_norm(out, weights.norm_weight, weights.eps).transpose(1, 2)
    return normed.reshape(inputs.gate.shape) * torch.sigmoid(inputs.gate)


def _unit(x: Tensor, scale: float) -> Tensor:
    return x * (scale * torch.rsqrt((x * x).sum(-1, keepdim=True) + QK_NORM_EPS))


class Convolution(torch.autograd.Function):
    """Autograd would make a padded copy of the gradient for each tap."""

    @staticmethod
    def forward(ctx: Any, window: Tensor, conv: Tensor) -> Tensor:
        ctx.save_for_backward(window, conv)
        count = len(window) - len(conv) + 1
        out = window[:count] * conv[0]
        for tap in range(1, len(conv)):
            out.addcmul_(window[tap : tap + count], conv[tap])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        window, conv = ctx.saved_tensors
        to_window, to_conv = torch.zeros_like(window), []
        for tap in range(len(conv)):
            span = slice(tap, tap + len(grad))
            to_window[span].addcmul_(grad, conv[tap])
            to_conv.append((window[span] * grad).sum(0))
        return to_window, torch.stack(to_conv)
