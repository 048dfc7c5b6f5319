"""Faults that public ports of K3 have had, each planted in a working kernel set."""

from dataclasses import replace
from functools import partial

import torch

from k3_kernels.experts import Expert
from k3_kernels.kda import reference
from k3_kernels.sequences import Sequences


def a_log_read_by_channel(kda, inputs, weights, cache, sequences):
    """Each channel takes the rate at its own index, padding included, and not its head's."""
    heads, size = len(weights.a_log), cache.state.shape[-1]
    rates = torch.cat([weights.a_log, torch.zeros(size - heads)]).exp().repeat(heads)
    decay = ((inputs.decay + weights.dt_bias) * rates - weights.dt_bias).to(inputs.q.dtype)
    return kda(
        inputs._replace(decay=decay), replace(weights, a_log=torch.zeros(heads)), cache, sequences
    )


def softplus_decay(kda, inputs, weights, cache, sequences):
    return kda(inputs, replace(weights, lower_bound=None), cache, sequences)


def eps_on_the_mean(_, inputs, weights, cache, sequences):
    right = reference.QK_NORM_EPS
    reference.QK_NORM_EPS *= cache.state.shape[-1]
    try:
        return reference.kda(inputs, weights, cache, sequences)
    finally:
        reference.QK_NORM_EPS = right


def state_left_transposed(kda, inputs, weights, cache, sequences):
    out = kda(inputs, weights, cache, sequences)
    if sequences.max_query_len > 1:
        cache.state.copy_(cache.state.mT.clone())
    return out


def nan_for_a_decode_among_prefills(kda, inputs, weights, cache, sequences):
    out = kda(inputs, weights, cache, sequences)
    if sequences.max_query_len > 1:
        out[: sequences.num_decodes] = torch.nan
    return out


def overflow_in_a_long_chunk(kda, inputs, weights, cache, sequences):
    """The decay is factored over the whole chunk, as exp(g) · exp(-g), at its steepest."""
    g = weights.lower_bound * torch.arange(sequences.max_query_len).max()
    return kda(inputs, weights, cache, sequences) * (g.exp() * (-g).exp()).to(inputs.q.dtype)


def old_state_kept(kda, inputs, weights, cache, sequences):
    return kda(inputs, weights, cache, replace(sequences, lengths=sequences.lengths + 1))


def snapshot_never_written(kda, inputs, weights, cache, sequences):
    return kda(inputs, weights, replace(cache, snapshot_after=None, snapshot_slots=None), sequences)


def lone_decode_forgets(kda, inputs, weights, cache, sequences):
    if len(inputs.q) == 1:
        sequences = Sequences.of([1], [0])
    return kda(inputs, weights, cache, sequences)


def _repacked(change, pack, experts, *rest):
    return pack([Expert(*map(change, expert)) for expert in experts], *rest)


nibbles_swapped = partial(_repacked, lambda m: m._replace(values=m.values << 4 | m.values >> 4))
scales_misread = partial(_repacked, lambda m: m._replace(scales=m.scales.clamp(max=m.scales.min())))


def bias_in_bf16(route, logits, bias, routing):
    return route(logits, bias.bfloat16().float(), routing)


def rope_dimensions_ignored(mla, query, latent, *rest):
    query = query.clone()
    query[..., -(latent.shape[1] - rest[0].shape[2]) :] = 0
    return mla(query, latent, *rest)


def situ_uncapped(activate, gate, up, activation):
    return activate(gate, up, replace(activation, gate_cap=None))


def eps_of_the_wrong_norm(rms_norm, x, weight, eps):
    return rms_norm(x, weight, 2**-7)


def latest_tokens_picked(select, query, weights, *rest):
    return select(query, torch.zeros_like(weights), *rest)


def bank_gains_the_mix(stream, sites, running_sum, bank):
    """From the second block on, as in the first the mix is the running sum."""
    inner = stream(sites, running_sum, bank)

    class Faulty:
        def mix(self, site, delta):
            mixed = inner.mix(site, delta)
            if sites.appends[site] and site:
                bank[:, sites.banked[site]] = mixed
            return mixed

    return Faulty()


def plant(kernels, op, fault):
    return replace(kernels, **{op: partial(fault, getattr(kernels, op))})
