"""Drafts the tokens that followed an earlier copy of a sequence's last few tokens."""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.config import SpeculativeConfig
from vllm.v1.worker.cpu.input_batch import InputBatch


class NgramDrafter:
    """Follows vLLM's rule: the longest match, and of those the latest.

    vLLM's own drafter pads a short or missing match. This one does not, so that a step with no
    match costs no more than a plain one.
    """

    def __init__(self, config: SpeculativeConfig, request_states: Any) -> None:
        self._lookup = config.prompt_lookup_min, config.prompt_lookup_max
        self._count = config.num_speculative_tokens
        self._states = request_states

    def propose(self, batch: InputBatch, num_sampled: Tensor) -> list[list[int]]:
        tokens, lengths = self._states.all_token_ids.numpy(), self._states.total_len.numpy()
        return [
            continuation(tokens[request, : lengths[request]], *self._lookup, self._count)
            if sampled
            else []
            for request, sampled in zip(batch.idx_mapping_np, num_sampled.tolist(), strict=True)
        ]


def continuation(tokens: np.ndarray, shortest: int, longest: int, count: int) -> list[int]:
    """Returns up to `count` tokens that followed a match of `shortest` to `longest` tokens."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    matched = 1
    while matched < longest:
        longer = ends[ends >= matched]
        if len(longer):
            longer = longer[tokens[longer - matched] == tokens[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < shortest or not len(ends):
        return []
    return tokens[ends[-1] + 1 :][:count].tolist()
