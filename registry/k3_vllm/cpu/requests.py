"""Refuses the sampling options that vLLM would let through, and that would stop its CPU runner."""

from typing import Any

import torch
from vllm.exceptions import VLLMValidationError
from vllm.v1.worker.cpu import logits_processors as tables


def check_sampling(params: Any) -> None:
    """Checks that the options fit the runner's tables, which are float32 and of fixed width."""
    held_back = params.all_stop_token_ids if params.min_tokens else ()
    for name, ids, most in (
        ("allowed_token_ids", params.allowed_token_ids, tables.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, tables.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", held_back, tables.MAX_NUM_STOP_TOKEN_IDS),
    ):
        if len(ids or ()) > most:
            raise VLLMValidationError(f"{name} may hold at most {most} token ids.", parameter=name)
    if params.repetition_penalty > torch.finfo(torch.float32).max:
        raise VLLMValidationError("repetition_penalty is too large for float32.")
