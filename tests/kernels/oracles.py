"""The published formulas in fp64, one token at a time. They share no code with the kernels."""

import math

import torch
import torch.nn.functional as F

from tests.kernels.checks import exact


def norm(x, weight, eps):
    return F.rms_norm(exact(x), x.shape[-1:], exact(weight), eps)


def activation(gate, up, gate_cap, up_cap):
    a, b = exact(gate), exact(up)
    left = gate_cap * (a / gate_cap).tanh() * a.sigmoid() if gate_cap else F.silu(a)
    return left * (up_cap * (b / up_cap).tanh() if up_cap else b)


def mxfp4(packed, scales):
    """From the OCP definition: a sign, two exponent bits with bias 1, and one mantissa bit."""
    codes = torch.empty(packed.shape[0], packed.shape[1] * 2, dtype=torch.float64)
    codes[:, 0::2], codes[:, 1::2] = packed.cpu() % 16, packed.cpu() // 16
    exponent, mantissa = codes % 8 // 2, codes % 2
    size = torch.where(exponent == 0, mantissa / 2, 2 ** (exponent - 1) * (1 + mantissa / 2))
    return (1 - 2 * (codes // 8)) * size * 2 ** (exact(scales).repeat_interleave(32, 1) - 127)


def kda(inputs, weights):
    """One whole sequence: its outputs, and its (history, state) after each token."""
    q, k, v, decay, beta, gate = map(exact, inputs)
    count, heads = beta.shape
    taps = len(weights.conv)
    raw = F.pad(torch.cat([q, k, v], 1), (0, 0, taps - 1, 0))
    mixed = F.silu(F.conv1d(raw.T[None], exact(weights.conv).T[:, None], groups=raw.shape[1])[0].T)
    q, k, v = (x.view(count, heads, -1) for x in mixed.split([q.shape[1]] * 2 + [v.shape[1]], 1))
    q = q / (q.square().sum(-1, keepdim=True) + 1e-6).sqrt() / math.sqrt(q.shape[-1])
    k = k / (k.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    z = (decay + exact(weights.dt_bias)).view(count, heads, -1)
    rate = exact(weights.a_log).exp().view(heads, 1)
    bound = weights.lower_bound
    g = -rate * z.exp().log1p() if bound is None else bound * (rate * z).sigmoid()

    state = torch.zeros(heads, v.shape[-1], k.shape[-1], dtype=torch.float64)
    outputs, after = [], []
    for t in range(count):
        key = k[t, :, :, None]
        state = state * g[t].exp()[:, None]
        state = state + beta[t].sigmoid().view(-1, 1, 1) * (v[t, :, :, None] - state @ key) @ key.mT
        outputs.append((state @ q[t, :, :, None])[..., 0])
        after.append((raw[t + 1 : t + taps], state))
    normed = norm(torch.stack(outputs), weights.norm_weight, weights.eps)
    return normed.flatten(1) * gate.sigmoid(), after


def mla(query, latent, kv_b, gate, nope):
    """The last `len(query)` tokens of one sequence, with a key and a value for each head."""
    rank = kv_b.shape[-1]
    c, r = exact(latent[:, :rank]), exact(latent[:, rank:])
    expanded = c @ exact(kv_b).mT
    keys = torch.cat([expanded[..., :nope], r.expand(len(kv_b), -1, -1)], -1)
    visible = torch.ones(len(query), len(latent), dtype=torch.bool).tril(len(latent) - len(query))
    heads = F.scaled_dot_product_attention(
        exact(query).transpose(0, 1), keys, expanded[..., nope:], visible
    )
    out = heads.transpose(0, 1).flatten(1)
    return out if gate is None else out * exact(gate).sigmoid()


# e4m3 by its definition, in the order of its codes: a bias of 7, and no infinity.
FP8_SIZES = [
    (fraction / 8 + (exponent > 0)) * 2.0 ** (max(exponent, 1) - 7)
    for exponent in range(16)
    for fraction in range(8)
][:-1]


def round_to_fp8(x):
    """The nearest e4m3 value. Of two as near, the one with an even code comes first."""
    x, sizes = exact(x), torch.tensor(FP8_SIZES[::2] + FP8_SIZES[1::2], dtype=torch.float64)
    distance = (x.abs().clamp(max=max(FP8_SIZES))[..., None] - sizes).abs()
    return sizes[distance.argmin(-1)].copysign(x).where(~x.isnan(), x)


def packed_weight(format, parts):
    """Any packed weight, from the tensors that a checkpoint stores."""
    packed, scales = parts["packed"], parts["scale"]
    a_word = 2 * packed.itemsize
    row, column = torch.arange(len(packed))[:, None], torch.arange(packed.shape[1] * a_word)
    codes = packed.long()[:, column // a_word] >> 4 * (column % a_word) & 15
    if str(format).endswith("FP4"):
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()[codes % 8] * (
            1 - codes // 8 * 2
        )
        if str(format) == "MXFP4":
            return values * 2 ** (scales.double()[:, column // 32] - 127)
        return values * scales.double()[:, column // 16] / parts["global_scale"].double()
    group = parts.get("g_idx", column // (format.group_size or len(column))).long()
    zeros = 8
    if format.zero_points:
        zeros = parts["zero_point"].long()[row // 8, group] >> 4 * (row % 8) & 15
    return (codes - zeros) * scales.double()[:, group]
