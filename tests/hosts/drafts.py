"""Drafts from a script, so that a test decides which tokens the host will accept."""

from typing import NamedTuple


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
