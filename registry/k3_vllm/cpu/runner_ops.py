"""Implements the compiled ops that vLLM's standalone CPU runner calls.

`requests` maps each row of the batch to its row in the runner's per-request tables. Drafts are fed
by `speculation.py`, not by these ops.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor


def _on_arrays(op: Callable[..., ndarray | None]) -> Callable[..., Tensor | None]:
    """Hands an op its tensors as NumPy arrays, which are far quicker for a few numbers."""

    @wraps(op)
    def call(*arguments: Any) -> Tensor | None:
        result = op(*(x.numpy() if isinstance(x, Tensor) else x for x in arguments))
        return None if result is None else torch.from_numpy(result)

    return call


def _counts(query_start: ndarray, rows: int) -> ndarray:
    return query_start[1 : rows + 1] - query_start[:rows]


def _tokens(requests: ndarray, query_start: ndarray) -> tuple[ndarray, ndarray]:
    """Finds each token's request, and its offset among that request's new tokens."""
    rows = np.arange(len(requests)).repeat(_counts(query_start, len(requests)))
    return requests[rows], np.arange(len(rows)) - query_start[rows]


def _ids_at(token_ids: ndarray, requests: ndarray, positions: ndarray) -> ndarray:
    return token_ids[requests, np.minimum(positions, token_ids.shape[1] - 1)]


@_on_arrays
def gather_block_table(
    table: ndarray, out: ndarray, requests: ndarray, num_blocks: ndarray, padded_rows: int
) -> None:
    counts = num_blocks[requests]
    width = max(counts.tolist(), default=0)
    out[: len(requests), :width] = table[requests, :width] * (np.arange(width) < counts[:, None])


@_on_arrays
def compute_slot_mapping(
    table: ndarray,
    slots: ndarray,
    requests: ndarray,
    query_start: ndarray,
    positions: ndarray,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill(padding)
    if enabled:
        owners, _ = _tokens(requests, query_start)
        columns, offsets = divmod(positions[: len(owners)], block_size)
        slots[: len(owners)] = table[owners, columns].astype(np.int64) * block_size + offsets


@_on_arrays
def prepare_prefill_inputs(
    input_ids: ndarray,
    next_tokens: ndarray,
    requests: ndarray,
    query_start: ndarray,
    token_ids: ndarray,
    prefill_len: ndarray,
    computed: ndarray,
) -> None:
    """Copies in each prompt's next tokens. Only a draft model reads `next_tokens`: it is unset."""
    owners, offsets = _tokens(requests, query_start)
    prompt = _ids_at(token_ids, owners, computed[owners] + offsets)
    np.copyto(input_ids[: len(owners)], prompt, where=computed[owners] < prefill_len[owners])


@_on_arrays
def prepare_pos_seq_lens(
    requests: ndarray, query_start: ndarray, computed: ndarray, positions: ndarray, lengths: ndarray
) -> None:
    owners, offsets = _tokens(requests, query_start)
    positions[: len(owners)] = computed[owners] + offsets
    lengths.fill(0)
    lengths[: len(requests)] = computed[requests] + _counts(query_start, len(requests))


@_on_arrays
def combine_sampled_and_draft_tokens(
    input_ids: ndarray,
    requests: ndarray,
    last_sampled: ndarray,
    query_start: ndarray,
    lengths: ndarray,
    prefill_len: ndarray,
    drafts: ndarray,
    logits_start: ndarray,
    num_logits: int,
    num_new_sampled: int,
) -> ndarray:
    count = len(requests)
    last_token = query_start[1 : count + 1].astype(np.int64) - 1
    decoding = lengths[:count] > prefill_len[requests]
    input_ids[last_token[decoding]] = last_sampled[requests[decoding], 0]
    return last_token[_counts(logits_start, count) > 0]


@_on_arrays
def post_update(
    requests: ndarray,
    computed: ndarray,
    last_sampled: ndarray,
    output_counts: None,  # the CPU's penalties count for themselves
    sampled: ndarray,
    num_sampled: ndarray,
    num_rejected: ndarray,
    query_start: ndarray | None,
    token_ids: ndarray,
    total_len: ndarray,
) -> None:
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        fed = 0 if query_start is None else query_start[row + 1] - query_start[row]
        computed[request] += fed - num_rejected[row]
        if added := num_sampled[row]:
            last_sampled[request, 0] = sampled[row, added - 1]
            room = token_ids[request, total_len[request] :][:added]
            room[:] = sampled[row, : len(room)]
            total_len[request] += added


@_on_arrays
def get_prompt_logprobs_token_ids(
    num_tokens: int, query_start: ndarray, requests: ndarray, computed: ndarray, token_ids: ndarray
) -> ndarray:
    owners, offsets = _tokens(requests, query_start)
    following = np.zeros(num_tokens, np.int64)
    following[: len(owners)] = _ids_at(token_ids, owners, computed[owners] + offsets + 1)
    return following


def gumbel_sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Samples a token for each row. Its noise depends only on its request's seed and position."""
    choices = logits.argmax(-1)
    for row in temperatures[requests].nonzero().flatten().tolist():
        request = requests[row]
        # Torch's generator keeps only 32 bits of a seed, so NumPy's makes the noise.
        generator = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[row])])
        # This is `generator.gumbel`, which takes its logarithms one by one.
        noise = torch.from_numpy(-np.log(-np.log(1 - generator.random(logits.shape[1]))))
        temperature = float(temperatures[request]) if apply_temperature else 1.0
        choices[row] = (logits[row].double() / temperature + noise).argmax()
    return choices


def apply_logit_bias(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    num_stops: Tensor,
    stop_if_nothing_else: Tensor,
    stop_ids: Tensor,
    any_may_stop_early: bool,
) -> None:
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=False):
        if num_allowed[request]:
            banned = torch.ones_like(row, dtype=torch.bool)
            banned[allowed_ids[request, : num_allowed[request]]] = False
            row.masked_fill_(banned, -torch.inf)
        biased = slice(num_biased[request])
        row.index_add_(0, biased_ids[request, biased], biases[request, biased])
        if position + 1 < min_lengths[request]:
            stops = stop_ids[request, : num_stops[request]].long()
            without_stops = row.index_fill(0, stops, -torch.inf)
            if not (stop_if_nothing_else[request] and without_stops.isneginf().all()):
                row.copy_(without_stops)


RUNNER_OPS: dict[str, Callable[..., Any]] = {
    f"{op.__name__}_cpu": op
    for op in (
        gather_block_table,
        compute_slot_mapping,
        prepare_prefill_inputs,
        prepare_pos_seq_lens,
        combine_sampled_and_draft_tokens,
        post_update,
        get_prompt_logprobs_token_ids,
        gumbel_sample,
        apply_logit_bias,
    )
}
# The original binds the process to one NUMA node, which mapped weights need not fit in.
RUNNER_OPS["init_cpu_memory_env"] = lambda nodes: None
