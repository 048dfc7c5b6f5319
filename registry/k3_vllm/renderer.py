"""Makes vLLM's prompts with our encoder, and stops tokenising one that is far past the context.

vLLM's own guard allows as many characters as the context would hold if every token were the
longest one. For K3 that is 268 million, and chats skip the guard.
"""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel
from vllm.inputs import TextPrompt, TokensPrompt
from vllm.multimodal.media.connector import merge_media_io_kwargs
from vllm.renderers.chat_utils import parse_chat_messages, parse_chat_messages_async
from vllm.renderers.kimi_k3 import KimiK3Renderer
from vllm.renderers.params import ChatParams, TokenizeParams
from vllm.utils.async_utils import make_async

from k3_plugin.chat.apis import completions
from k3_plugin.chat.handover import find_chat
from k3_plugin.chat.request import Chat, ChatSettings
from k3_plugin.chat.vocabulary import TokenLimit
from k3_plugin.hosts.reach import inherits
from k3_vllm import compat
from k3_vllm.chat_routes import serve_chats

_KEEP_TRANSPARENCY = {"image": {"image_mode": None}}


@inherits("_tokenize_prompt", "_executor")
class Renderer(KimiK3Renderer):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        # These are here, so that other models' servers are left alone.
        compat.refuse_unsendable_requests()
        compat.stop_at(frozenset(self.get_tokenizer().other_stop_ids))
        grammars = config.structured_outputs_config
        most_spaces = 1 if grammars.disable_any_whitespace else None
        serve_chats(grammars.backend in ("auto", "xgrammar"), most_spaces)

    def render_messages(self, messages: list[Any], params: ChatParams) -> Any:
        chat = self._chat(messages, params)
        _, images, _ = parse_chat_messages(**self._image_request(chat, params))
        return self._prompt(chat, params, images)

    async def render_messages_async(self, messages: list[Any], params: ChatParams) -> Any:
        chat = self._chat(messages, params)
        _, images, _ = await parse_chat_messages_async(**self._image_request(chat, params))
        return await make_async(self._prompt, executor=self._executor)(chat, params, images)

    def render_chat(
        self, conversations: Any, chat_params: ChatParams, tok_params: Any = None, **options: Any
    ) -> Any:
        limited = self._with_limit(chat_params, tok_params)
        return super().render_chat(conversations, limited, tok_params, **options)

    async def render_chat_async(
        self, conversations: Any, chat_params: ChatParams, tok_params: Any = None, **options: Any
    ) -> Any:
        limited = self._with_limit(chat_params, tok_params)
        return await super().render_chat_async(conversations, limited, tok_params, **options)

    def _tokenize_prompt(self, prompt: TextPrompt, params: TokenizeParams) -> TokensPrompt:
        """Tokenises a raw prompt. vLLM then truncates the ids, or checks their number."""
        vocabulary = self.get_tokenizer().vocabulary
        ids = vocabulary.encode(prompt["prompt"], markers=True, limit=self._limit(params))
        if prompt.get("multi_modal_data") or prompt.get("multi_modal_uuids"):
            return super()._tokenize_prompt(prompt, params)  # which also finds image placeholders
        return TokensPrompt(prompt_token_ids=ids, **prompt)

    def _chat(self, messages: list[Any], params: ChatParams) -> Chat:
        """Reads the messages itself for a caller that brings no ticket, such as `LLM.chat`."""
        if chat := find_chat(params.chat_template_kwargs):
            return chat
        fields = {"tool_choice": params.tool_choice, "response_format": params.response_format}
        body = {
            name: value.model_dump(by_alias=True) if isinstance(value, BaseModel) else value
            for name, value in fields.items()
        }
        body |= {"messages": messages, "chat_template_kwargs": params.chat_template_kwargs}
        return completions.read(body, ChatSettings(self.model_config.hf_config.model_type))

    def _image_request(self, chat: Chat, params: ChatParams) -> dict[str, Any]:
        """Asks vLLM to load the images, so that its rules on files and hosts apply."""
        return {
            "messages": [{"role": "user", "content": chat.images}],
            "model_config": self.model_config,
            "content_format": "openai",
            "media_io_kwargs": merge_media_io_kwargs(_KEEP_TRANSPARENCY, params.media_io_kwargs),
            "mm_processor_kwargs": params.mm_processor_kwargs,
        }

    def _prompt(self, chat: Chat, params: ChatParams, images: Any) -> Any:
        limit = params.chat_template_kwargs.get("token_limit")
        prompt = TokensPrompt(prompt_token_ids=chat.encode(self.get_tokenizer().vocabulary, limit))
        return chat.messages, prompt | ({"multi_modal_data": images} if images else {})

    def _with_limit(self, chat_params: ChatParams, params: TokenizeParams | None) -> ChatParams:
        limit = {"token_limit": self._limit(params or self.default_chat_tok_params)}
        return replace(chat_params, chat_template_kwargs=chat_params.chat_template_kwargs | limit)

    def _limit(self, params: TokenizeParams) -> TokenLimit | None:
        if params.max_input_tokens is None:
            return None
        if params.truncate_prompt_tokens is None:
            return TokenLimit(params.max_input_tokens)
        side = params.truncation_side or self.get_tokenizer().truncation_side
        return TokenLimit(params.max_input_tokens, "last" if side == "left" else "first")
