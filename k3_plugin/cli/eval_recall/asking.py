"""Puts each question to a server twice: with nothing cached, and with its conversation cached."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple
from uuid import uuid4

from k3_plugin.cli.eval_recall import documents
from k3_plugin.cli.eval_recall.conversation import Conversation, position_of
from k3_plugin.cli.probing.server import Server
from k3_plugin.errors import K3Error

DEFAULT_LENGTHS = (1000, 4000, 16000)
_MOST_TOKENS = 4096
# Where a server has no reasoning parser, the thoughts are in the reply. They are not the answer.
_THOUGHTS = re.compile(r".*(</think>|<\|close\|>think<\|sep\|>)", re.DOTALL)


class Reply(NamedTuple):
    text: str
    cut_off: bool
    prompt_tokens: int
    cached_tokens: int | None


@dataclass(frozen=True)
class Trial:
    length: int
    depth: int | None
    turn: int
    warm: bool
    question: str
    answer: str
    reply: str
    correct: bool
    cut_off: bool
    prompt_tokens: int
    cached_tokens: int | None


class Asker:
    def __init__(self, server: Server, max_tokens: int | None) -> None:
        self.server = server
        self.max_tokens = max_tokens or int(min(_MOST_TOKENS, (server.context or math.inf) / 8))

    def built_in(self, lengths: Sequence[int] | None, turns: int) -> list[Conversation]:
        """Sized by what the server says that two samples come to."""
        # The rest is for the later turns, and for the error of the estimate.
        room = 0.9 * ((self.server.context or math.inf) - self.max_tokens)
        lengths = lengths or [n for n in DEFAULT_LENGTHS if n <= room] or [int(room / 2)]
        if max(lengths) > room:
            raise K3Error(
                f"A length of {max(lengths)} leaves no room for replies in this server's context. "
                f"Keep --lengths to {max(int(room), 0)}, or lower --max-tokens."
            )
        samples = [" ".join(documents.filler(size, Random(0))) for size in (1, 1000)]
        short, long = (self._chat([sample], uuid4().hex, 1).prompt_tokens for sample in samples)
        rate = (len(samples[1]) - len(samples[0])) / max(long - short, 1)
        return [
            conversation
            for length in sorted(set(lengths))
            for conversation in documents.conversations(length, int((length - short) * rate), turns)
        ]

    def converse(self, conversation: Conversation) -> Iterator[Trial]:
        """Both runs of a turn see the same history, so only the cache differs."""
        session, length = uuid4().hex, conversation.length
        history: list[str] = []
        for turn, question in enumerate(conversation.questions, 1):
            opening = f"{conversation.document}\n\n" if turn == 1 and conversation.document else ""
            history.append(opening + question.text)
            cold = self._chat(history, session if turn == 1 else uuid4().hex, self.max_tokens)
            warm = self._chat(history, session, self.max_tokens)
            length = length or 2 ** math.ceil(math.log2(max(cold.prompt_tokens, 1)))
            for reply in (cold, warm):
                yield Trial(
                    length=length,
                    depth=question.depth,
                    turn=turn,
                    warm=reply is warm,
                    question=question.text,
                    answer=question.answer,
                    reply=reply.text,
                    correct=position_of(question.answer, reply.text) is not None,
                    cut_off=reply.cut_off,
                    prompt_tokens=reply.prompt_tokens,
                    cached_tokens=reply.cached_tokens,
                )
            history.append(cold.text)

    def _chat(self, turns: Sequence[str], session: str, max_tokens: int) -> Reply:
        """Requests of different sessions share no prefix in the server's cache."""
        body: dict[str, Any] = {"model": self.server.model, "temperature": 0}
        if self.server.host:
            body["cache_salt"] = session
        else:  # another server may refuse that field, or ignore it
            turns = [f"{session}\n\n{turns[0]}", *turns[1:]]
        body["max_tokens"] = max_tokens
        body["messages"] = [
            {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)
        ]
        reply = self.server.call(url := f"{self.server.api}/chat/completions", body)
        try:
            choice, usage = reply["choices"][0], reply["usage"]
            text = choice["message"].get("content") or ""
            thoughts = _THOUGHTS.match(text)
            return Reply(
                text[thoughts.end() if thoughts else 0 :].strip(),
                choice.get("finish_reason") == "length",
                int(usage["prompt_tokens"]),
                (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            )
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self.server.unexpected(url, reply) from None
