"""Makes vLLM's K3 renderer stop tokenising a prompt that is far longer than the context.

vLLM's own guard allows as many characters as the context would hold if every token were the
longest one. For K3 that is 268 million, and chats skip the guard.
"""

from dataclasses import replace
from typing import Any

from vllm.inputs import TextPrompt, TokensPrompt
from vllm.renderers.kimi_k3 import KimiK3Renderer
from vllm.renderers.params import ChatParams, TokenizeParams

from k3_plugin.chat.vocabulary import TokenLimit
from k3_plugin.hosts.reach import inherits
from k3_vllm import compat


@inherits("_tokenize_prompt")
class Renderer(KimiK3Renderer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        compat.refuse_unsendable_requests()  # here, so that other models' servers are left alone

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
