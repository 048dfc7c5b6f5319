import torch
from torch import Tensor

from k3_kernels.cpu_runtime import FLOATS, launch, require, require_sequences
from k3_kernels.kda import QK_NORM_EPS, KdaCache, KdaInputs, KdaWeights
from k3_kernels.library import library_op
from k3_kernels.sequences import Sequences


def kda(inputs: KdaInputs, weights: KdaWeights, cache: KdaCache, sequences: Sequences) -> Tensor:
    _check(inputs, weights, cache, require_sequences(sequences))
    out = inputs.v.new_empty(inputs.v.shape)
    _kda(
        out,
        list(inputs),
        [weights.conv, weights.a_log, weights.dt_bias, weights.norm_weight],
        cache.history,
        cache.state,
        [
            cache.slots,
            cache.snapshot_after,
            cache.snapshot_slots,
            cache.tentative,
            sequences.query_start,
            sequences.lengths,
        ],
        weights.lower_bound,
        weights.eps,
    )
    return out


def _check(inputs: KdaInputs, weights: KdaWeights, cache: KdaCache, rows: int) -> None:
    require("state", cache.state, [None] * 4, FLOATS, dense=2)
    slots, heads, value_size, key_size = cache.state.shape
    keys, values = heads * key_size, heads * value_size

    require("q", inputs.q, [None, keys], FLOATS)
    widths = (keys, keys, values, keys, heads, values)
    for name, part, width in zip(inputs._fields, inputs, widths, strict=True):
        require(name, part, [inputs.q.shape[0], width], [inputs.q.dtype])

    channels = 2 * keys + values
    require("conv", weights.conv, [None, channels], [torch.float32])
    require("a_log", weights.a_log, [heads], [torch.float32])
    require("dt_bias", weights.dt_bias, [keys], [torch.float32])
    require("norm_weight", weights.norm_weight, [value_size], [torch.float32])

    history_shape = [slots, weights.conv.shape[0] - 1, channels]
    require("history", cache.history, history_shape, [inputs.q.dtype], dense=0)
    require("slots", cache.slots, [rows], [torch.int32], dense=0)
    if cache.tentative is not None:
        require("tentative", cache.tentative, [rows], [torch.int32], dense=0)
    if cache.snapshot_after is not None and cache.snapshot_slots is not None:
        require("snapshot_after", cache.snapshot_after, [rows], [torch.int32], dense=0)
        require("snapshot_slots", cache.snapshot_slots, [rows], [torch.int32], dense=0)
    elif cache.snapshot_after is not None or cache.snapshot_slots is not None:
        raise ValueError("snapshot_after and snapshot_slots must be given together")


@library_op("cpu_kda", mutates=("out", "history", "state"))
def _kda(
    out: Tensor,
    inputs: list[Tensor],
    weights: list[Tensor],
    history: Tensor,
    state: Tensor,
    indices: list[Tensor | None],
    lower_bound: float | None,
    eps: float,
) -> None:
    bound = (lower_bound is not None, lower_bound or 0.0)
    launch("kda", out, *inputs, *weights, history, state, *indices, *bound, eps, QK_NORM_EPS)
