"""Implements in torch the compiled ops that vLLM's standalone CPU runner calls.

`requests` maps each row of the batch to its row in the runner's per-request tables. Drafts are fed
by `speculation.py`, not by these ops.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _tokens(requests: Tensor, query_start: Tensor) -> tuple[Tensor, Tensor]:
    """Finds each token's request, and its offset among that request's new tokens."""
    starts = query_start[: len(requests) + 1].long()
    rows = torch.repeat_interleave(starts.diff())
    return requests.long()[rows], torch.arange(len(rows)) - starts[rows]


def _ids_at(token_ids: Tensor, requests: Tensor, positions: Tensor) -> Tensor:
    return token_ids[requests, positions.clamp(max=token_ids.shape[1] - 1)]


def gather_block_table(
    table: Tensor, out: Tensor, requests: Tensor, num_blocks: Tensor, padded_rows: int
) -> None:
    counts = num_blocks[requests]
    width = max(counts.tolist(), default=0)
    out[: len(requests), :width] = table[requests, :width] * (torch.arange(width) < counts[:, None])


def compute_slot_mapping(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    query_start: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    if enabled:
        owners, _ = _tokens(requests, query_start)
        at = positions[: len(owners)]
        slots[: len(owners)] = table[owners, at // block_size].long() * block_size + at % block_size


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_tokens: Tensor,
    requests: Tensor,
    query_start: Tensor,
    token_ids: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
) -> None:
    """Copies in each prompt's next tokens. Only a draft model reads `next_tokens`: it is unset."""
    owners, offsets = _tokens(requests, query_start)
    fed = input_ids[: len(owners)]
    prompt = _ids_at(token_ids, owners, computed[owners] + offsets)
    fed.copy_(prompt.where(computed[owners] < prefill_len[owners], fed))


def prepare_pos_seq_lens(
    requests: Tensor, query_start: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    owners, offsets = _tokens(requests, query_start)
    positions[: len(owners)] = computed[owners] + offsets
    lengths.zero_()
    lengths[: len(requests)] = computed[requests] + query_start[: len(requests) + 1].diff()


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    query_start: Tensor,
    lengths: Tensor,
    prefill_len: Tensor,
    drafts: Tensor,
    logits_start: Tensor,
    num_logits: int,
    num_new_sampled: int,
) -> Tensor:
    count = len(requests)
    last_token = query_start[1 : count + 1].long() - 1
    decoding = lengths[:count] > prefill_len[requests]
    input_ids[last_token[decoding]] = last_sampled[requests[decoding], 0].to(input_ids.dtype)
    return last_token[logits_start[: count + 1].diff() > 0]


def post_update(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    output_counts: None,  # the CPU's penalties count for themselves
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start: Tensor | None,
    token_ids: Tensor,
    total_len: Tensor,
) -> None:
    count, live = len(requests), requests >= 0
    fed = 0 if query_start is None else query_start[: count + 1].diff()
    computed[requests[live]] += (fed - num_rejected[:count])[live].to(computed.dtype)

    grew = live & (num_sampled[:count] > 0)
    owners, tokens, added = requests[grew], sampled[:count][grew], num_sampled[:count][grew]
    last_sampled[owners, 0] = tokens[torch.arange(len(owners)), added - 1].to(last_sampled.dtype)
    offsets = torch.arange(tokens.shape[1])
    positions = total_len[owners, None] + offsets
    kept = (offsets < added[:, None]) & (positions < token_ids.shape[1])
    token_ids[owners[:, None].expand_as(kept)[kept], positions[kept]] = tokens[kept].int()
    total_len[owners] += added.to(total_len.dtype)


def get_prompt_logprobs_token_ids(
    num_tokens: int, query_start: Tensor, requests: Tensor, computed: Tensor, token_ids: Tensor
) -> Tensor:
    owners, offsets = _tokens(requests, query_start)
    following = torch.zeros(num_tokens, dtype=torch.int64)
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
        noise = torch.from_numpy(generator.gumbel(size=logits.shape[1]))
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
