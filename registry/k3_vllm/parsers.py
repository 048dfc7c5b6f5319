"""vLLM's K3 parsers, mended where they lose a tool call or leak a marker."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.reasoning.kimi_k3_reasoning_parser import KimiK3ReasoningParser
from vllm.tool_parsers.kimi_k3_tool_parser import KimiK3ToolParser

from k3_plugin.chat.segments import without_cut_tag
from k3_plugin.hosts.reach import inherits

_THOUGHT_START, _THOUGHT_END = "<|open|>think<|sep|>", "<|close|>think<|sep|>"
_MESSAGE_END = "<|close|>message<|sep|>"
# The model may open the next channel without closing its thought.
_AFTER_THOUGHT = (_THOUGHT_END, "<|open|>response<|sep|>", "<|open|>tools<|sep|>")
_END_OF_THOUGHT = re.compile("|".join(map(re.escape, _AFTER_THOUGHT)))


@inherits("_think_open_ids", "_thinking_enabled", "_content_after_reasoning")
class ReasoningParser(KimiK3ReasoningParser):
    _text_left_thought: bool | None = None  # stays None in the engine, which sees only ids

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """Also says yes if a raw prompt opened no thought, or a grammar would wait for ever."""
        tag = self._think_open_ids
        starts = (at for at, id_ in enumerate(input_ids) if id_ == tag[0])
        return super().is_reasoning_end(input_ids) or not any(
            list(input_ids[at : at + len(tag)]) == tag for at in starts
        )

    def is_reasoning_end_streaming(
        self, input_ids: Sequence[int], delta_ids: Iterable[int]
    ) -> bool:
        """Goes by the text and not the ids, as a stop string holds the text back."""
        if self._text_left_thought is None:
            return super().is_reasoning_end_streaming(input_ids, delta_ids)
        return self._text_left_thought

    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        text = without_cut_tag(model_output)
        thought, rest = _split_thought(text) if self._thinking_enabled else ("", text)
        return thought or None, self._content_after_reasoning(rest or "", request)

    def extract_reasoning_streaming(
        self, previous_text: str, current_text: str, delta_text: str, *_: Any, **__: Any
    ) -> DeltaMessage | None:
        markers = (_THOUGHT_START, *_AFTER_THOUGHT)
        sent = _before_partial(_split_thought(previous_text)[0], markers)
        thought, rest = _split_thought(current_text)
        self._text_left_thought = rest is not None
        new = (_before_partial(thought, markers) if rest is None else thought)[len(sent) :]
        return DeltaMessage(reasoning=new or None, content=rest or None) if new or rest else None


class ToolParser(KimiK3ToolParser):
    def extract_tool_calls_streaming(
        self, previous_text: str, current_text: str, *args: Any, **kwargs: Any
    ) -> DeltaMessage | None:
        """Cuts the text at the message's end, which may come while its response is open."""
        text = _before_partial(current_text.partition(_MESSAGE_END)[0], [_MESSAGE_END])
        return super().extract_tool_calls_streaming(previous_text, text, *args, **kwargs)


def _split_thought(text: str) -> tuple[str, str | None]:
    """Returns the thought, and what follows it if it has ended."""
    text = text.removeprefix(_THOUGHT_START)
    if end := _END_OF_THOUGHT.search(text):
        return text[: end.start()], text[end.start() :].removeprefix(_THOUGHT_END)
    return text, None


def _before_partial(text: str, markers: Sequence[str]) -> str:
    """Drops an ending that more text could turn into one of the markers."""
    for start in range(max(len(text) - max(map(len, markers)), 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return text[:start]
    return text
