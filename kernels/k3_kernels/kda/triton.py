"""Sends the leading one-token sequences to the decode kernel, and the rest to the chunked ones."""

from torch import Tensor

from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kda.triton_decode import decode
from k3_kernels.kda.triton_head import Batch
from k3_kernels.kda.triton_prefill import prefill
from k3_kernels.library import library_op
from k3_kernels.sequences import Sequences


def kda(inputs: KdaInputs, weights: KdaWeights, cache: KdaCache, sequences: Sequences) -> Tensor:
    out = inputs.v.new_empty(inputs.v.shape)
    _launch(
        out,
        cache.history,
        cache.state,
        list(inputs),
        [weights.conv, weights.a_log, weights.dt_bias, weights.norm_weight],
        weights.lower_bound,
        weights.eps,
        cache.slots,
        cache.snapshot_after,
        cache.snapshot_slots,
        cache.tentative,
        sequences.query_start,
        sequences.lengths,
        sequences.num_decodes,
    )
    return out


@library_op("triton_kda", mutates=("out", "history", "state"))
def _launch(
    out: Tensor,
    history: Tensor,
    state: Tensor,
    inputs: list[Tensor],
    parameters: list[Tensor],
    lower_bound: float | None,
    eps: float,
    slots: Tensor,
    snapshot_after: Tensor | None,
    snapshot_slots: Tensor | None,
    tentative: Tensor | None,
    query_start: Tensor,
    lengths: Tensor,
    num_decodes: int,
) -> None:
    conv, a_log, dt_bias, norm_weight = parameters
    weights = KdaWeights(conv, a_log, dt_bias, norm_weight, lower_bound, eps)
    optional = snapshot_after, snapshot_slots, tentative
    for run, first, end in ((decode, 0, num_decodes), (prefill, num_decodes, len(lengths))):
        if first < end:
            cache = KdaCache(
                history, state, slots[first:], *(x if x is None else x[first:] for x in optional)
            )
            starts = query_start[first:]
            run(out, Batch(KdaInputs(*inputs), weights, cache, starts, lengths[first:end]))
