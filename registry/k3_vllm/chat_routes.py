"""Patches vLLM's chat routes, so that they answer as Moonshot's API does."""

import sys
from contextlib import aclosing
from functools import cache
from typing import Any

from fastapi import Request
from vllm import envs

from k3_plugin.chat.handover import api_of, find_chat, hand_over
from k3_plugin.chat.request import ChatSettings
from k3_plugin.hosts.reach import patches, uses
from k3_vllm.serve_args import PARSER

_APP = "vllm.entrypoints.launchers.app"
_SERVING = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"


@cache
def serve_chats(uses_xgrammar: bool, most_spaces: int | None) -> None:
    use_our_parser(uses_xgrammar=uses_xgrammar, most_spaces=most_spaces)
    if _APP in sys.modules:  # an offline engine has no routes
        _read_requests_first()
        _finish_whole_replies()
        _finish_streamed_replies()


@patches("vllm.parser.parser_manager:ParserManager.get_parser")
def use_our_parser(get_parser: Any, **settings: Any) -> Any:
    """Puts our parser over the one that vLLM composes, unless the user named other parsers."""
    from k3_vllm.parsers import Parser

    def get_ours(_: type, tool_parser_name: Any, reasoning_parser_name: Any, **options: Any) -> Any:
        theirs = get_parser(tool_parser_name, reasoning_parser_name, **options)
        if reasoning_parser_name != PARSER or tool_parser_name not in (PARSER, None):
            return theirs
        kept = ("reasoning_parser_cls", "tool_parser_cls", "tool_strict_level")
        members = {name: getattr(theirs, name) for name in kept}
        return type("Parser", (Parser,), members | settings)

    return classmethod(get_ours)


@patches(f"{_APP}:init_exception_handler")
@uses("vllm.entrypoints.serve.utils.api_utils:validate_json_request")
def _read_requests_first(prepare_app: Any) -> Any:
    """Joins a check that each route runs before FastAPI makes a request object of the JSON."""
    from vllm.entrypoints.serve.utils.api_utils import validate_json_request

    async def check_and_read(request: Request) -> None:
        await validate_json_request(request)
        if api := api_of(request.url.path):
            request.state.k3_chat = _read(api, await request.json(), request.app.state)

    def prepare_and_join(app: Any) -> None:
        prepare_app(app)
        app.dependency_overrides[validate_json_request] = check_and_read

    return prepare_and_join


def _read(api: str, body: Any, state: Any) -> Any:
    if api == "responses" and envs.VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT:
        return None  # vLLM then runs tools itself, and adds to the conversation
    renderer, responses = state.online_renderer, getattr(state, "openai_serving_responses", None)
    settings = ChatSettings(
        renderer.model_config.hf_config.model_type,
        renderer.default_chat_template_kwargs,
        renderer.reasoning_effort_map,
        renderer.exclude_tools_when_tool_choice_none,
    )
    store = responses.response_store if responses and responses.enable_store else None
    chat = hand_over(api, body, settings, store)
    # vLLM reuses a prefill server's ids only for text, and cannot see the images in a stand-in.
    if chat and chat.images and isinstance(transfer := body.get("kv_transfer_params"), dict):
        transfer.pop("prompt_token_ids", None)
    return chat


@patches(f"{_SERVING}.chat_completion_full_generator")
def _finish_whole_replies(generate: Any) -> Any:
    async def generate_and_finish(serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        return _as_moonshots(await generate(serving, request, *args, **kwargs), request, "message")

    return generate_and_finish


@patches(f"{_SERVING}.chat_completion_stream_generator_raw")
def _finish_streamed_replies(generate: Any) -> Any:
    async def generate_and_finish(serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        async with aclosing(generate(serving, request, *args, **kwargs)) as chunks:
            async for chunk in chunks:
                yield _as_moonshots(chunk, request, "delta")

    return generate_and_finish


def _as_moonshots(response: Any, request: Any, message_field: str) -> Any:
    """Adds Moonshot's name for the thought, and counts the prompt as Moonshot and SGLang do."""
    for choice in getattr(response, "choices", ()):  # an error has none
        if (message := getattr(choice, message_field)).reasoning is not None:
            message.reasoning_content = message.reasoning
    chat, usage = find_chat(request.chat_template_kwargs), getattr(response, "usage", None)
    if chat and usage:
        uncounted = min(chat.uncounted_tokens, usage.prompt_tokens)
        usage.prompt_tokens -= uncounted
        usage.total_tokens -= uncounted
    return response
