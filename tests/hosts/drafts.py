"""Drafts from a script, so that a test decides which tokens the host will accept."""

from contextlib import contextmanager
from typing import NamedTuple

# Patterns for `script`.
ALL, NONE, SOME = {}, {"wrong": range(999)}, {"wrong": (3, 4, 9, 14), "missing": (7,)}
NO_DRAFT = {"missing": range(999)}


class Script(NamedTuple):
    truth: list  # a prompt and the reply that it will get
    offered: list  # what is drafted at each position; None ends a draft


def script(prompt, reply, wrong=(), missing=()):
    """Offers the reply, but for the positions in it that are `wrong` or `missing`."""
    offered = [
        None if index in missing else (token + 1) % 290 if index in wrong else token
        for index, token in enumerate(reply)
    ]
    return Script(prompt + reply, prompt + offered)


def draft(scripts, tail, length, count):
    """The draft for a sequence of `length` tokens that ends with `tail`."""
    for truth, offered in scripts:
        if truth[length - len(tail) : length] == tail:
            tokens = [*offered[length : length + count], None]
            return tokens[: tokens.index(None)]
    return []


@contextmanager
def half_right_drafts(engine, cases):
    """Drafts the golden replies with some errors, and checks that the host took some of them."""
    if cases:
        engine.call("script_drafts", scripts=[script(c.prompt, c.tokens, **SOME) for c in cases])
    yield
    if cases:
        accepted, rejected = engine.call("draft_counts")
        assert accepted > 0 < rejected
