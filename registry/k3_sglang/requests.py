"""Refuses the requests that SGLang would let through, and that would then stop the server."""

import json
from functools import cache
from typing import Any

import msgspec

from k3_plugin.chat.instructions import check_depth
from k3_plugin.errors import RequestError
from k3_sglang.compat import requests as compat

_fields = cache(msgspec.structs.fields)


def guard_requests() -> None:
    compat.before_scheduling(_check)
    compat.refuse_malformed_fields()
    compat.refuse_on_every_route()
    compat.limit_tokenizing()
    compat.count_without_limit()


def _check(manager: Any, request: Any, message: Any) -> None:
    sampling, model = message.sampling_params, manager.model_config
    for part in (message, sampling, getattr(message, "session_params", None)):
        if part is not None:
            _convert_fields(part)
    if not (message.input_ids or request.input_embeds):
        raise RequestError("The prompt is empty.")
    id_fields = {"The prompt": message.input_ids, "stop_token_ids": sampling.stop_token_ids}
    for name, ids in id_fields.items():
        for id_ in (min(ids), max(ids)) if ids else ():
            if not 0 <= id_ < model.vocab_size:
                raise RequestError(
                    f"{name} has the token id {id_}, which is out of vocabulary. "
                    f"Ids go from 0 to {model.vocab_size - 1}."
                )
    if any(len(row) != model.hidden_size for row in request.input_embeds or ()):
        raise RequestError(f"Each row of input_embeds must have {model.hidden_size} numbers.")
    labels = getattr(request, "custom_labels", None) if manager.enable_metrics else None
    if labels and (unknown := labels.keys() - manager.metrics_collector.labels.keys()):
        raise RequestError(f"custom_labels has {min(unknown)!r}, which this server's metrics lack.")
    for name in ("temperature", "repetition_penalty"):
        if not 1e-20 <= getattr(sampling, name) <= 1e20:  # float32 logits would turn to NaN
            raise RequestError(f"{name} must be from 1e-20 to 1e20.")
    grammars = {
        "The JSON schema": sampling.json_schema,
        "The structural tag": sampling.structural_tag,
    }
    for name, text in grammars.items():
        if text:
            _check_nesting(text, name)


def _convert_fields(message: msgspec.Struct) -> None:
    """Gives each value from a client the type that SGLang declares for it, or refuses it."""
    for field in _fields(type(message)):
        value = getattr(message, field.name)
        # SGLang checks logit_bias itself, and takes keys of either type.
        if isinstance(value, int | float | str | list | dict) and field.name != "logit_bias":
            try:
                value = msgspec.convert(value, field.type, strict=False)
            except msgspec.ValidationError as error:
                raise RequestError(f"{field.name} has the wrong type: {error}") from None
            msgspec.structs.force_setattr(message, field.name, value)


def _check_nesting(text: str, name: str) -> None:
    try:
        grammar = json.loads(text)
    except RecursionError:
        raise RequestError(f"{name} is nested too deeply to read. Flatten it.") from None
    except ValueError:
        return  # SGLang reports this itself
    check_depth(grammar, name)
