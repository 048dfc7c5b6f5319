from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Options:
    """Host-neutral engine settings. What is left unset is not passed to the host at all."""

    dtype: str | None = "float32"
    chunk: int | None = None  # the most tokens in one step
    cramped: bool = False  # room for one 512-token sequence, but not for four
    one_slot: bool = False  # one sequence at a time, no prefix cache, so one state slot is reused
    tp: int = 1
    pp: int = 1
    ep: bool = False
    drafts: int = 0  # n-gram speculation, with this many draft tokens a step
    dspark: str | None = None  # a draft model's folder
    extra: dict = field(default_factory=dict)  # the host's own arguments


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    cached: int = 0
