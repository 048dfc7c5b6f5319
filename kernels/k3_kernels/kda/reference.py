import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.kda import QK_NORM_EPS, KdaCache, KdaInputs, KdaWeights
from k3_kernels.norm.reference import rms_norm
from k3_kernels.sequences import Sequences


def kda(inputs: KdaInputs, weights: KdaWeights, cache: KdaCache, sequences: Sequences) -> Tensor:
    out = torch.zeros_like(inputs.v)
    for row, tokens, past in sequences.spans():
        slot = int(cache.slots[row])
        if slot < 0:
            continue
        history, state = cache.history[slot].clone(), cache.state[slot].float().clone()
        if past == 0:
            history.zero_()
            state.zero_()

        start = tokens.start
        if cache.snapshot_after is not None and (count := int(cache.snapshot_after[row])) > 0:
            assert cache.snapshot_slots is not None
            head = slice(start, start + count)
            out[head] = _advance(inputs, head, weights, history, state)
            snapshot = int(cache.snapshot_slots[row])
            cache.history[snapshot], cache.state[snapshot] = history, state
            start = head.stop
        if start < tokens.stop:
            rest = slice(start, tokens.stop)
            out[rest] = _advance(inputs, rest, weights, history, state)
        if cache.tentative is None or not cache.tentative[row]:
            cache.history[slot], cache.state[slot] = history, state
    return out


def log_decay(decay: Tensor, weights: KdaWeights) -> Tensor:
    """Computes g [T, H, K], the log of the decay, from the decay projection [T, H·K]."""
    z = (decay.float() + weights.dt_bias).unflatten(1, (len(weights.a_log), -1))
    rate = weights.a_log.exp()[:, None]
    if weights.lower_bound is None:
        return -rate * F.softplus(z)
    return weights.lower_bound * torch.sigmoid(rate * z)


def _advance(
    inputs: KdaInputs, tokens: slice, weights: KdaWeights, history: Tensor, state: Tensor
) -> Tensor:
    """Runs some tokens of one sequence, updating its history and state in place."""
    heads, value_size, key_size = state.shape
    x = KdaInputs(*(part[tokens] for part in inputs))
    count = len(x.q)

    window = torch.cat([history, torch.cat([x.q, x.k, x.v], dim=1)]).float()
    history.copy_(window[count:])
    mixed = F.silu(
        torch.stack([c * window[j : j + count] for j, c in enumerate(weights.conv)]).sum(0)
    )
    widths = [heads * key_size, heads * key_size, heads * value_size]
    q, k, v = (part.unflatten(1, (heads, -1)) for part in mixed.split(widths, dim=1))
    q = _unit(q) * key_size**-0.5
    k = _unit(k)
    retained = log_decay(x.decay, weights).exp()
    beta = torch.sigmoid(x.beta.float())

    outputs = []
    for t in range(count):
        state *= retained[t, :, None, :]
        error = v[t] - (state * k[t, :, None, :]).sum(-1)
        state += (beta[t, :, None] * error)[:, :, None] * k[t, :, None, :]
        outputs.append((state * q[t, :, None, :]).sum(-1))

    normed = rms_norm(torch.stack(outputs), weights.norm_weight, weights.eps)
    return (normed.flatten(1) * torch.sigmoid(x.gate.float())).to(x.v.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + QK_NORM_EPS)
