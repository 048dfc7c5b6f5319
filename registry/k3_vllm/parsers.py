"""Reads and constrains K3's replies in vLLM, in the same way as in SGLang."""

import json
from collections.abc import Sequence
from typing import Any

from vllm import envs
from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    FunctionCall,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.kimi_k3 import KimiK3Parser
from vllm.parser.metrics import record_tool_parser_invocation
from vllm.reasoning.kimi_k3_reasoning_parser import KimiK3ReasoningParser
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from k3_plugin.chat.grammar import reply_grammar
from k3_plugin.chat.handover import find_chat
from k3_plugin.chat.replies import CallPiece, ReplyReader, read_reply
from k3_plugin.hosts.reach import inherits, uses

_PROTOCOLS = "vllm.entrypoints.openai"


@inherits("_think_open_ids")
class ReasoningParser(KimiK3ReasoningParser):
    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """Also says yes if a raw prompt opened no thought, or a grammar would wait for ever."""
        tag = self._think_open_ids
        starts = (at for at, id_ in enumerate(input_ids) if id_ == tag[0])
        return super().is_reasoning_end(input_ids) or not any(
            list(input_ids[at : at + len(tag)]) == tag for at in starts
        )


class Parser(KimiK3Parser):
    uses_xgrammar = True
    most_spaces: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options = kwargs.get("chat_template_kwargs") or {}
        self._chat = find_chat(options)
        self._respelt = self._chat.respelt_tools if self._chat else ()
        self._in_thought = options.get("thinking", options.get("enable_thinking")) is not False
        self._reader: ReplyReader | None = None

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._in_thought = not self.is_reasoning_end(prompt_token_ids)

    def adjust_request(self, request: Any) -> Any:
        grammar = self._grammar(request)
        if grammar is None:
            if self._chat and request.tools and not isinstance(request, ResponsesRequest):
                functions = self._chat.choice.allowed or self._chat.choice.declared
                request.tools = [ChatCompletionToolsParam(function=f) for f in functions.values()]
            return super().adjust_request(request)
        _constrain(request, StructuredOutputsParams(structural_tag=json.dumps(grammar)))
        return self.reasoning_parser.adjust_request(request)

    def _grammar(self, request: Any) -> Any:
        """Returns None where vLLM's own way must be kept: for a client's grammar, or a flag."""
        response_format = getattr(getattr(request, "response_format", None), "type", None)
        if request.structured_outputs or response_format == "structural_tag":
            return None
        if not (self._chat and self.uses_xgrammar and envs.VLLM_ENFORCE_STRICT_TOOL_CALLING):
            return None
        return reply_grammar(
            self._chat,
            self.model_tokenizer.vocabulary,
            with_thought=True,
            all_strict=self.tool_strict_level == ToolStrictLevel.PARAMETER,
            most_spaces=self.most_spaces,
        )

    def parse(self, model_output: str, request: Any, *_: Any, **__: Any) -> Any:
        reply = read_reply(model_output, self._in_thought, self._respelt)
        calls = [
            FunctionCall(id=call.id, name=call.name, arguments=call.arguments)
            for call in self._wanted(reply.calls, request, is_streaming=False)
        ]
        return reply.thought or None, reply.text or None, calls or None

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        if self._reader is None:
            if prompt_token_ids is not None:
                self.set_prompt_token_ids(prompt_token_ids)
            self._reader = ReplyReader(self._in_thought, self._respelt)
        reply = self._reader.read(delta_text, finished)
        calls = self._wanted(reply.calls, request, is_streaming=True)
        fields = {
            "reasoning": request.include_reasoning and reply.thought,
            "content": reply.text,
            "tool_calls": [_delta(call) for call in calls],
        }
        fields = {name: value for name, value in fields.items() if value}
        return DeltaMessage(**fields) if fields else None

    @staticmethod
    def _wanted(calls: list[CallPiece], request: Any, is_streaming: bool) -> list[CallPiece]:
        if request.tool_choice == "none":
            return []
        record_tool_parser_invocation(
            is_tool_called=bool(calls), is_streaming=is_streaming, request=request
        )
        return calls


def _delta(call: CallPiece) -> DeltaToolCall:
    if call.name is None:
        return DeltaToolCall(index=call.index, function=DeltaFunctionCall(arguments=call.arguments))
    function = DeltaFunctionCall(name=call.name, arguments=call.arguments)
    return DeltaToolCall(index=call.index, id=call.id, type="function", function=function)


@uses(
    f"{_PROTOCOLS}.chat_completion.protocol:ChatCompletionRequest._grammar_from_parser",
    f"{_PROTOCOLS}.responses.protocol:ResponsesRequest._parser_structured_outputs",
)
def _constrain(request: Any, grammar: StructuredOutputsParams) -> None:
    request._grammar_from_parser = True  # so vLLM applies it from the first token
    if isinstance(request, ResponsesRequest):
        request._parser_structured_outputs = grammar
    else:
        request.structured_outputs, request.response_format = grammar, None
