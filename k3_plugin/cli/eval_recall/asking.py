"""Puts each question to a server twice: with nothing cached, and with its conversation cached."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from random import Random
from typing import Any
from uuid import uuid4

from k3_plugin.cli.eval_recall import documents
from k3_plugin.cli.eval_recall.conversation import Conversation, position_of
from k3_plugin.cli.probing.server import Server, cached_tokens
from k3_plugin.errors import K3Error

DEFAULT_LENGTHS = (1000, 4000, 16000)
_MOST_TOKENS = 4096
# Where a server has no reasoning parser, the thoughts are in the reply. They are not the answer.
_THOUGHTS = re.compile(r"^.*(</think>|<\|close\|>think<\|sep\|>)", re.DOTALL)


@dataclass(frozen=True)
class Reply:
    reply: str
    cut_off: bool
    prompt_tokens: int
    cached_tokens: int | None


@dataclass(frozen=True)
class Trial(Reply):
    length: int
    depth: int | None
    turn: int
    warm: bool
    question: str
    answer: str
    correct: bool


class Asker:
    def __init__(self, server: Server, max_tokens: int | None) -> None:
        self.server = server
        self.max_tokens = max_tokens or int(min(_MOST_TOKENS, (server.context or math.inf) / 8))

    def built_in(self, lengths: Sequence[int] | None, turns: int) -> list[Conversation]:
        """Writes documents of these lengths in tokens, as the server's tokenizer counts them."""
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
        """Asks each question cold and warm with the same history, so only the cache differs."""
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
                    **asdict(reply),
                    length=length,
                    depth=question.depth,
                    turn=turn,
                    warm=reply is warm,
                    question=question.text,
                    answer=question.answer,
                    correct=position_of(question.answer, reply.reply) is not None,
                )
            history.append(cold.reply)

    def _chat(self, turns: Sequence[str], session: str, max_tokens: int) -> Reply:
        """Sends one chat. Chats of different sessions share no prefix in the server's cache."""
        body = {"model": self.server.model, "temperature": 0, "max_tokens": max_tokens}
        if self.server.host:
            body["cache_salt"] = session
        else:  # another server may refuse that field, or ignore it
            turns = [f"{session}\n\n{turns[0]}", *turns[1:]]
        body["messages"] = [
            {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)
        ]
        return self.server.call("v1/chat/completions", _read_reply, body)


def _read_reply(response: Any) -> Reply:
    choice, usage = response["choices"][0], response["usage"]
    text = _THOUGHTS.sub("", choice["message"].get("content") or "").strip()
    cut_off = choice.get("finish_reason") == "length"
    return Reply(text, cut_off, int(usage["prompt_tokens"]), cached_tokens(usage))
