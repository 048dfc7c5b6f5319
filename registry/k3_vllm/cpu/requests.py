"""Refuses the sampling options that vLLM would let through, and that would stop its CPU runner."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.worker.cpu import logits_processors as tables

from k3_plugin.hosts.reach import uses

# vLLM adds the model's own end tokens to a request's stop tokens after this check.
_ROOM_FOR_END_TOKENS = 8
_TABLES = ("ALLOWED_TOKEN_IDS", "LOGIT_BIAS_TOKENS", "STOP_TOKEN_IDS")


@uses(*(f"{tables.__name__}:MAX_NUM_{name}" for name in _TABLES))
def check_sampling(params: Any) -> None:
    """Checks that the options fit the runner's tables, which are float32 and of fixed width."""
    held_back = params.all_stop_token_ids if params.min_tokens else ()
    for name, ids, most in (
        ("allowed_token_ids", params.allowed_token_ids, tables.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, tables.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", held_back, tables.MAX_NUM_STOP_TOKEN_IDS - _ROOM_FOR_END_TOKENS),
    ):
        if len(ids or ()) > most:
            raise VLLMValidationError(f"{name} may hold at most {most} token ids.", parameter=name)
    if not 1e-20 <= params.repetition_penalty <= 1e20:
        raise VLLMValidationError("repetition_penalty must be from 1e-20 to 1e20.")
