"""Questions for the demo model, with their answers. No seed here gives text that it trained on."""

import re
from random import Random
from typing import NamedTuple

from demo.text.dialogues import NOTED
from demo.text.facts import Fact, draw_facts, draw_own_facts
from demo.text.pictures import Picture, draw_picture
from demo.text.prose import write_document
from demo.text.schemas import Json, answer_format, tool

WEATHER_TOOL = tool("get_weather", "city", "Get the weather in a city.")
ANSWER_FORMAT = answer_format()
PICTURE_QUESTION = "What colour is this?"


class Question(NamedTuple):
    text: str
    answer: str  # one word, or a number
    reply: str  # the whole sentence that the model should say

    def is_answered_by(self, reply: str) -> bool:
        return self.answer in re.findall(r"\w+", reply)


class Reading(NamedTuple):
    document: str
    questions: list[Question]  # one for each fact, in the document's order

    def messages(self, question: Question, role: str = "system") -> list[Json]:
        """With the role "user", the document and the question share a turn."""
        if role == "user":
            return [{"role": "user", "content": f"{self.document}\n\n{question.text}"}]
        return [
            {"role": role, "content": self.document},
            {"role": "user", "content": question.text},
        ]


class Conversation(NamedTuple):
    messages: list[Json]  # the last one asks `question`
    question: Question


def reading(seed: int, tokens: int = 1500) -> Reading:
    """A document of at least so many tokens, and a few more."""
    rng = _unseen(seed)
    text, facts = write_document(rng, tokens)
    return Reading(text, [_question(rng, fact) for fact in facts])


def conversation(seed: int, turns: int = 6) -> Conversation:
    """The user tells one fact a turn, and then asks for the first."""
    rng = _unseen(seed)
    own = draw_own_facts(rng, min(turns, 3))
    facts = own + draw_facts(rng, turns - len(own))
    rng.shuffle(facts)
    messages: list[Json] = []
    for fact in facts:
        messages.append({"role": "user", "content": f"{fact.statement(rng)}."})
        messages.append({"role": "assistant", "content": NOTED})
    question = _question(rng, facts[0])
    return Conversation([*messages, {"role": "user", "content": question.text}], question)


def picture(seed: int, size: tuple[int, int] | None = (112, 112)) -> Picture:
    """With no size, it is any from 1×1 to 240×240."""
    return draw_picture(_unseen(seed), size)


def _question(rng: Random, fact: Fact) -> Question:
    return Question(fact.question(rng), fact.value, fact.reply())


def _unseen(seed: int) -> Random:
    # Training seeds its generators with strings that start differently.
    return Random(f"unseen {seed}")
