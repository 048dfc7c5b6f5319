"""Sends the leading one-token sequences to the decode kernel, and the rest to the chunked ones."""

from torch import Tensor

from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kda.triton_decode import decode
from k3_kernels.kda.triton_head import Batch
from k3_kernels.kda.triton_prefill import allocate_chunks, prefill
from k3_kernels.library import library_op
from k3_kernels.sequences import Sequences

# The largest default of vLLM's --max-num-seqs. Each further prefill takes 1 KB a head.
_MOST_SEQUENCES = 1024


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


def scratch_bytes(inputs: KdaInputs) -> int:
    """Bounds what `kda` takes beside its result."""
    (tokens, heads), out = inputs.beta.shape, inputs.v.new_empty(inputs.v.shape, device="meta")
    sizes = inputs.k.shape[1] // heads, inputs.v.shape[1] // heads
    chunks = allocate_chunks(out, min(tokens, _MOST_SEQUENCES), heads, *sizes)
    return sum(part.nbytes for part in chunks)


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
