"""The CUDA ops of vLLM's own K3 and its drafts, in torch. Every scale is 1."""

from itertools import pairwise

import torch

FP8 = torch.float8_e4m3fn


def _as_integers(values):
    return values.view({1: torch.uint8, 4: torch.int32}[values.itemsize])


def _write_rows(cache, slots, latent, rope):
    slots = slots[: len(latent)]
    rows, real = torch.cat([latent, rope.flatten(1)], 1).to(cache.dtype), slots >= 0
    places = slots[real] // cache.shape[1], slots[real] % cache.shape[1]
    _as_integers(cache)[places] = _as_integers(rows)[real]


def join_keys(nope, rope):
    rope = rope.to(nope.dtype).reshape(len(nope), 1, -1)
    return torch.cat([nope, rope.expand(-1, nope.shape[1], -1)], 2)


def prefill(q, nope, rope, latent, cache, slots, *rotation):
    _write_rows(cache, slots, latent, rope)
    return join_keys(nope, rope)


def prefill_fp8(q, nope, rope, latent, v, cache, slots, *scales_and_rotation):
    return q.to(FP8), prefill(q, nope, rope, latent, cache, slots).to(FP8), v.to(FP8)


def join_fp8(keys_and_values, rope, nope_dim):
    keys, values = keys_and_values[..., :nope_dim], keys_and_values[..., nope_dim:]
    return join_keys(keys, rope).to(FP8), values.to(FP8)


def decode(q, q_rope, latent, rope, cache, slots, **scales_and_rotation):
    _write_rows(cache, slots, latent, rope)
    return torch.cat([q, q_rope], 2).to(cache.dtype)


def gather(src_cache, dst, block_table, cu_seq_lens, *args, seq_starts=None, **kwargs):
    size, edges = src_cache.shape[1], cu_seq_lens.tolist()
    for row, (start, end) in enumerate(pairwise(edges)):
        at = torch.arange(end - start) + (0 if seq_starts is None else seq_starts[row])
        rows = _as_integers(src_cache)[block_table[row, at // size].long(), at % size]
        _as_integers(dst)[start:end] = rows


def attend(q, rows, latents, out, log_sums, table, lengths, scratch, splits, scale, size, **_):
    for index, length in enumerate(lengths.tolist()):
        at = torch.arange(length)
        seen = _as_integers(rows)[table[index, at // size].long(), at % size, 0]
        seen = seen.view(rows.dtype).float()
        scores = q[index] @ seen.T * scale
        out[index] = scores.softmax(-1) @ seen[:, : latents.shape[-1]]
        log_sums[index] = scores.logsumexp(-1)


def weigh_by_rank(out, log_sums, rank, context, is_lse_base_on_e=True):
    """Scales a context-parallel rank's attention by its share of the softmax."""
    whole = log_sums.logsumexp(0)
    return out * (log_sums[rank] - whole).exp()[..., None], whole


def rms_norm(out, values, weight, eps):
    """With a weight for each layer, `values` starts with an axis of layers."""
    weight = weight.view(-1, *[1] * (values.ndim - 2), weight.shape[-1])
    out.copy_(torch.nn.functional.rms_norm(values.float(), values.shape[-1:], eps=eps) * weight)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    cos, sin = cos_sin_cache[positions][:, None].chunk(2, -1)
    heads = query.view(len(positions), -1, head_size)
    first, second = heads.chunk(2, -1) if is_neox else (heads[..., ::2], heads[..., 1::2])
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
