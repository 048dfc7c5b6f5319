"""What is timed. Every engine gets the same cases."""

from typing import NamedTuple

STEPS = 32


class Case(NamedTuple):
    sequences: int
    prompt_tokens: int  # 0 for a decode, which times `STEPS` steps

    @property
    def tokens_a_pass(self) -> int:
        return self.prompt_tokens or self.sequences

    @property
    def is_long(self) -> bool:
        """Says whether the case takes minutes. If so it runs once, as it spans many chunks."""
        return self.prompt_tokens > 1024


SPEED_CASES = {
    "decode": Case(1, 0),
    "decode-8": Case(8, 0),
    "prefill-256": Case(1, 256),
    "prefill-2048": Case(1, 2048),
}
_OTHER_CASES = ("long-context", "fp8-context", "speculation", "overhead", "ranks")
CASES = (*SPEED_CASES, *_OTHER_CASES, "divergence", "start")
MODES = ("exact", "deterministic", "int8", "int4")
