"""Mends SGLang's K3 reasoning parser, and reads calls in the same way as in vLLM."""

from typing import Any

from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call import kimik3_detector
from sglang.srt.function_call.core_types import StreamingParseResult as Parsed
from sglang.srt.function_call.core_types import ToolCallItem
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import KimiK3Detector, ReasoningParser, StreamingParseResult

from k3_plugin.chat.replies import Reply, ReplyReader, read_reply
from k3_plugin.chat.segments import without_cut_tag
from k3_plugin.hosts.reach import patches, uses
from k3_sglang.server_args import PARSER


class RespeltTool(Tool):
    """One of a chat's `respelt_tools`. A request's tools are all that a detector sees of it."""


class Call(ToolCallItem):
    id: str | None = None


class CallDetector(kimik3_detector.KimiK3Detector):
    _reader: ReplyReader | None = None

    def detect_and_parse(self, text: str, tools: list[Tool]) -> Parsed:
        return _parsed(read_reply(text, False, _respelt(tools)))

    def parse_streaming_increment(self, new_text: str, tools: list[Tool]) -> Parsed:
        return self._read(new_text, tools, finished=False)

    def finish(self, tools: list[Tool]) -> Parsed:
        return self._read("", tools, finished=True)

    def _read(self, text: str, tools: list[Tool], finished: bool) -> Parsed:
        self._reader = self._reader or ReplyReader(False, _respelt(tools))
        reply = self._reader.read(text, finished)
        self.incomplete_tool_call_indices = {self._reader.open_call} - {None}
        return _parsed(reply)


def _respelt(tools: list[Tool]) -> set[str]:
    return {tool.function.name for tool in tools if isinstance(tool, RespeltTool)}


def _parsed(reply: Reply) -> Parsed:
    calls = [
        Call(tool_index=c.index, name=c.name, parameters=c.arguments, source_text=c.source, id=c.id)
        for c in reply.calls
    ]
    return Parsed(normal_text=reply.text, calls=calls)


class Detector(KimiK3Detector):
    def finish(self) -> StreamingParseResult:
        """Drops the start of a tag that `max_tokens` cut, which SGLang would send as text."""
        held = super().finish()
        return StreamingParseResult(
            normal_text=without_cut_tag(held.normal_text),
            reasoning_text=without_cut_tag(held.reasoning_text),
        )


@uses(
    "sglang.srt.parser.reasoning_parser:ReasoningParser.DetectorMap",
    "sglang.srt.function_call.function_call_parser:FunctionCallParser.ToolCallParserEnum",
)
def mend_parsers() -> None:
    ReasoningParser.DetectorMap[PARSER] = Detector
    FunctionCallParser.ToolCallParserEnum[PARSER] = CallDetector


@patches("sglang.srt.entrypoints.openai.serving_chat:OpenAIServingChat._process_tool_call_id")
def keep_call_ids(make_id: Any) -> Any:
    return lambda serving, call, count: getattr(call, "id", None) or make_id(serving, call, count)
