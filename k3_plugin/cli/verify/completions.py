"""Asks either host to continue some token ids, which needs no tokenizer at either end."""

import math
from typing import Any, NamedTuple

from k3_plugin.cli.probing.server import Server, ServerError, cached_tokens

_TOP = 5


class Completion(NamedTuple):
    tokens: list[int]
    logprobs: list[dict[int, float]]  # of the likeliest tokens at each position; NaN if not finite
    cached: int | None  # None where the server does not say


def complete(server: Server, prompt: list[int], count: int, salt: str) -> Completion:
    """Decodes `count` tokens greedily. Requests with different salts share no cached prefix."""
    sampling = {"temperature": 0, "ignore_eos": True}
    body: dict[str, Any] = {"cache_salt": salt}
    if server.host == "sglang":  # its OpenAI route gives tokens only as text
        body |= {"input_ids": prompt, "sampling_params": sampling | {"max_new_tokens": count}}
        body |= {"return_logprob": True, "top_logprobs_num": _TOP}
        answer = server.call("generate", _read_sglang, body)
    else:
        body |= {"model": server.model, "prompt": prompt, "max_tokens": count, **sampling}
        body |= {"logprobs": _TOP, "return_tokens_as_token_ids": True}
        answer = server.call("v1/completions", _read_vllm, body)
    if not len(answer.tokens) == len(answer.logprobs) == count:
        raise ServerError(f"{server.root} did not give {count} tokens with log-probabilities.")
    return answer


def _read_sglang(reply: dict[str, Any]) -> Completion:
    info = reply["meta_info"]
    return Completion(
        [int(entry[1]) for entry in info["output_token_logprobs"]],
        [{int(e[1]): _number(e[0]) for e in top} for top in info["output_top_logprobs"]],
        info.get("cached_tokens"),
    )


def _read_vllm(reply: dict[str, Any]) -> Completion:
    def token(name: str) -> int:
        return int(name.removeprefix("token_id:"))

    logprobs = reply["choices"][0]["logprobs"]
    return Completion(
        list(map(token, logprobs["tokens"])),
        [{token(name): _number(v) for name, v in top.items()} for top in logprobs["top_logprobs"]],
        cached_tokens(reply["usage"]),
    )


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)
