"""Lets the plugin refuse a request in SGLang's server process, before a scheduler sees it.

A `ValueError` there is one request's 400. Any error in a scheduler stops the server.
"""

import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from k3_plugin.chat.vocabulary import TokenLimit
from k3_plugin.errors import RequestError
from k3_plugin.hosts.reach import patches, uses

_MANAGER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_SERVER = "sglang.srt.entrypoints.http_server"
_only_counting = ContextVar("only_counting", default=False)


@patches(f"{_MANAGER}._create_tokenized_object")
def before_scheduling(create: Any, check: Callable[[Any, Any, Any], None]) -> Any:
    """Shows `check` the manager, each request, and the message that a scheduler will get for it."""

    def create_and_check(manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        message = create(manager, request, *args, **kwargs)
        check(manager, request, message)
        return message

    return create_and_check


@patches(
    "sglang.srt.managers.io_struct:GenerateReqInput.__init__",
    "sglang.srt.managers.io_struct:GenerateReqInput.__getitem__",
    "sglang.srt.managers.io_struct:GenerateReqInput.normalize_batch_and_arguments",
    "sglang.srt.managers.io_struct:EmbeddingReqInput.normalize_batch_and_arguments",
    f"{_MANAGER}._validate_one_request",
    f"{_MANAGER}._create_tokenized_object",
)
def refuse_malformed_fields(read: Any) -> Any:
    """Answers 400, not 500, when SGLang trips over a field while it reads a request."""

    @wraps(read)
    def read_or_refuse(*args: Any, **kwargs: Any) -> Any:
        try:
            return read(*args, **kwargs)
        except (TypeError, AttributeError, LookupError, OverflowError, re.error) as error:
            raise RequestError(f"A field of the request is malformed: {error}") from error

    return read_or_refuse


def refuse_on_every_route() -> None:
    """Answers a `ValueError` with 400 on the few routes, such as Ollama's, that do not catch it."""
    if _SERVER in sys.modules:  # an offline engine has no routes
        _handle_value_errors()


@uses(f"{_SERVER}:app", f"{_SERVER}:_create_error_response")
def _handle_value_errors() -> None:
    server = sys.modules[_SERVER]
    server.app.add_exception_handler(ValueError, lambda _, e: server._create_error_response(e))


@patches(f"{_MANAGER}.init_tokenizer_and_processor")
def limit_tokenizing(load: Any) -> Any:
    """Tells our tokenizer the context length. SGLang would tokenise any prompt whole."""

    def load_and_limit(manager: Any) -> None:
        def limit() -> TokenLimit | None:
            # The length is None until the schedulers have started, and sized their caches.
            if _only_counting.get() or manager.max_req_input_len is None:
                return None
            keep: Any = "first" if manager.allow_auto_truncate else None
            return TokenLimit(manager.max_req_input_len, keep)

        load(manager)
        if hasattr(manager.tokenizer, "default_limit"):
            manager.tokenizer.default_limit = limit

    return load_and_limit


@patches(
    "sglang.srt.entrypoints.anthropic.serving:AnthropicServing.handle_count_tokens",
    "sglang.srt.entrypoints.openai.serving_tokenize:"
    "OpenAIServingTokenize._handle_non_streaming_request",
)
def count_without_limit(handle: Any) -> Any:
    """Lifts that limit on the routes that only count tokens, where clients ask if a text fits."""

    async def count(*args: Any, **kwargs: Any) -> Any:
        before = _only_counting.set(True)
        try:
            return await handle(*args, **kwargs)
        finally:
            _only_counting.reset(before)

    return count
