"""SGLang's K3 reasoning parser, mended where it leaks a marker."""

from sglang.srt.parser.reasoning_parser import KimiK3Detector, ReasoningParser, StreamingParseResult

from k3_plugin.chat.segments import without_cut_tag
from k3_plugin.hosts.reach import uses
from k3_sglang.server_args import PARSER


class Detector(KimiK3Detector):
    def finish(self) -> StreamingParseResult:
        """Drops the start of a tag that `max_tokens` cut, which SGLang would send as text."""
        held = super().finish()
        return StreamingParseResult(
            normal_text=without_cut_tag(held.normal_text),
            reasoning_text=without_cut_tag(held.reasoning_text),
        )


@uses("sglang.srt.parser.reasoning_parser:ReasoningParser.DetectorMap")
def mend_parser() -> None:
    ReasoningParser.DetectorMap[PARSER] = Detector
