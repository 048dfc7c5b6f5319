"""Patches SGLang's chat routes, so that they make the same prompt and grammar as vLLM's."""

import sys
from contextvars import ContextVar
from typing import Any

from fastapi import HTTPException, Request
from sglang.srt.entrypoints.openai.protocol import MessageProcessingResult, ResponseToolState, Tool
from sglang.srt.environ import ToolStrictLevel, envs
from xgrammar import StructuralTag

from k3_plugin.chat.apis import completions, responses
from k3_plugin.chat.grammar import reply_grammar
from k3_plugin.chat.handover import api_of, find_chat, hand_over
from k3_plugin.chat.request import Chat, ChatSettings
from k3_plugin.errors import RequestError
from k3_plugin.hosts.reach import patches, uses
from k3_sglang.compat.parsers import RespeltTool, keep_call_ids, mend_parsers

_SERVER = "sglang.srt.entrypoints.http_server"
_OPENAI = "sglang.srt.entrypoints.openai"
# SGLang counts a prompt's tokens where it no longer has the request.
_CHAT: ContextVar[Chat | None] = ContextVar("chat", default=None)


def serve_chats() -> None:
    mend_parsers()
    if _SERVER in sys.modules:  # an offline engine has no routes
        keep_call_ids()
        _read_requests_first()
        _prepare_chats()
        _prepare_responses()
        _bind_formats_once()
        _count_continued_turns_whole()


@uses(f"{_SERVER}:app", f"{_SERVER}:validate_json_request")
def _read_requests_first() -> None:
    """Joins a check that each route runs before FastAPI makes a request object of the JSON."""
    server = sys.modules[_SERVER]

    async def check_and_read(request: Request) -> None:
        _CHAT.set(None)
        await server.validate_json_request(request)
        api, state = api_of(request.url.path), request.app.state
        if not api or not _uses_our_encoder(state.openai_serving_chat):
            return
        stored = getattr(state, "openai_serving_responses", None)
        store = stored.response_store if stored and stored.enable_response_store else None
        body, settings = await request.json(), _settings(state.openai_serving_chat)
        try:
            request.state.k3_chat = hand_over(api, body, settings, store)
        except RequestError as error:
            raise HTTPException(400, str(error)) from None  # which each API words in its own way
        _CHAT.set(request.state.k3_chat)

    server.app.dependency_overrides[server.validate_json_request] = check_and_read


@patches(f"{_OPENAI}.serving_chat:OpenAIServingChat._process_messages")
def _prepare_chats(prepare_theirs: Any) -> Any:
    def prepare(serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.input_ids is not None or not _uses_our_encoder(serving):
            return prepare_theirs(serving, request, *args, **kwargs)
        chat = find_chat(request.chat_template_kwargs, request.messages[0].content)
        if chat is None:  # from a route that lacks the check, such as /invocations
            unset = set() if request.tool_choice != "none" or request.tools else {"tool_choice"}
            body = request.model_dump(exclude_unset=True, exclude=unset, by_alias=True)
            chat = completions.read(body, _settings(serving))
        prepared = _prepare(serving, chat, request.stop)
        request.chat_template_kwargs = {"thinking": chat.opens_thought}
        request.tools, request.skip_special_tokens = _tools(chat) or None, False
        if prepared.tool_call_constraint and chat.response_format:
            request.response_format = None
        return prepared

    return prepare


@patches(f"{_OPENAI}.serving_responses:OpenAIServingResponses._make_request")
@uses(f"{_OPENAI}.protocol:ResponsesRequest._tool_state")
def _prepare_responses(prepare_theirs: Any) -> Any:
    async def prepare(serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (chat := find_chat(request.chat_template_kwargs)) is None:
            return await prepare_theirs(serving, request, *args, **kwargs)
        namespaces = [tool for tool in request.tools if tool.type == "namespace"]
        request._tool_state = ResponseToolState(
            chat_tools=_tools(chat),
            names={
                responses.full_name(space.name, name): {"namespace": space.name, "name": name}
                for space in namespaces
                for name in (tool.get("name") for tool in space.tools or ())
            },
            discovered_custom_names=frozenset(t.name for t in request.tools if t.type == "custom"),
        )
        prepared = _prepare(serving, chat, request.stop)
        return chat.messages, [prepared.prompt_ids], [prepared.prompt_ids], prepared

    return prepare


@patches(f"{_OPENAI}.protocol:ResponsesRequest.to_sampling_params")
def _bind_formats_once(convert: Any) -> Any:
    """Hides `text.format` where our grammar holds it. SGLang refuses two grammars."""

    def convert_one(request: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("tool_call_constraint") and find_chat(request.chat_template_kwargs):
            request = request.model_copy(update={"text": None})
        return convert(request, *args, **kwargs)

    return convert_one


@patches(f"{_OPENAI}.serving_chat:OpenAIServingChat._uncounted_prompt_tokens")
def _count_continued_turns_whole(uncounted: Any) -> Any:
    return lambda serving: chat.uncounted_tokens if (chat := _CHAT.get()) else uncounted(serving)


def _prepare(serving: Any, chat: Chat, stop: Any) -> MessageProcessingResult:
    manager = serving.tokenizer_manager
    if chat.images and not manager.model_config.is_multimodal:
        raise RequestError("The request has an image, but this server only supports text input.")
    vocabulary = manager.tokenizer.vocabulary
    ids, grammar = chat.encode(vocabulary, manager.tokenizer.default_limit()), None
    if chat.choice.forced or manager.config_value("grammar_backend") == "xgrammar":
        is_compact = manager.config_value("constrained_json_disable_any_whitespace")
        most_spaces = manager.config_value("constrained_json_max_whitespace_cnt")
        grammar = reply_grammar(
            chat,
            vocabulary,
            with_thought=False,
            all_strict=envs.SGLANG_TOOL_STRICT_LEVEL.get() >= ToolStrictLevel.PARAMETER,
            most_spaces=1 if is_compact else most_spaces,
        )
    return MessageProcessingResult(
        prompt="",
        prompt_ids=ids,
        image_data=[part["image_url"]["url"] for part in chat.images] or None,
        audio_data=None,
        video_data=None,
        modalities=[],
        stop=stop,
        tool_call_constraint=grammar and ("structural_tag", StructuralTag.model_validate(grammar)),
        skip_special_tokens=False,
        require_reasoning=chat.opens_thought,
    )


def _tools(chat: Chat) -> list[Tool]:
    return [
        (RespeltTool if name in chat.respelt_tools else Tool)(function={"name": name})
        for name in chat.choice.declared
    ]


def _uses_our_encoder(serving: Any) -> bool:
    """Says no if the server has no tokenizer of ours, or was told to use a template."""
    has_ours = hasattr(serving.tokenizer_manager.tokenizer, "vocabulary")
    return has_ours and serving.template_manager.chat_template_name is None


def _settings(serving: Any) -> ChatSettings:
    model_type = serving.tokenizer_manager.model_config.hf_config.model_type
    return ChatSettings(model_type, serving.default_chat_template_kwargs)
