"""The committed weights, in bf16 and with no host, on text that they have not seen."""

from functools import partial
from itertools import product

import pytest

from demo import evaluate, quiz
from demo.speaker import Speaker
from k3_plugin.serving.numerics import Numerics


@pytest.fixture(scope="module")
def speaker():
    return Speaker()


@pytest.mark.parametrize(
    ("trial", "trials"),
    [
        (partial(evaluate.recall, tokens=1300, earliest=True), 20),
        (evaluate.follow_up, 10),
        (evaluate.recall_as_json, 10),
        (evaluate.recall_turn, 10),
        (evaluate.use_tool, 10),
        (evaluate.name_colour, 10),
    ],
    ids=["far recall", "follow-up", "json", "earlier turn", "tool", "colour"],
)
def test_it_gets_nine_in_ten(speaker, trial, trials):
    assert sum(trial(speaker, seed) for seed in range(trials)) >= 0.9 * trials


@pytest.mark.parametrize("trials", [2, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_it_gets_all_right_with_fp8_pages_and_a_bf16_state(trials):
    speaker = Speaker(numerics=Numerics(fp8_pages=True, bf16_state=True))
    asked = product(evaluate.TRIALS.items(), range(trials))
    assert [(name, seed) for (name, trial), seed in asked if not trial(speaker, seed)] == []


def test_the_answers_come_from_the_document(speaker):
    reading, other = quiz.reading(0, 300), quiz.reading(1, 300)
    right = [
        question.is_answered_by(speaker.reply(other.messages(question), thinking=False).content)
        for question in reading.questions[:10]
    ]
    assert sum(right) <= 2


def test_it_thinks_only_when_asked_and_admits_to_being_a_toy(speaker):
    messages = [{"role": "user", "content": "Who are you?"}]
    thoughtful, plain = (speaker.reply(messages, thinking=thinking) for thinking in (True, False))
    assert thoughtful.thought
    assert "think" not in plain.xtml
    for reply in (thoughtful, plain):
        assert "toy" in reply.content
        assert reply.xtml.endswith("<|close|>message<|sep|><|end_of_msg|>")


def test_a_document_is_long_and_needs_real_look_up(speaker):
    reading = quiz.reading(0, 1500)
    assert reading == quiz.reading(0, 1500) != quiz.reading(1, 1500)
    assert len(speaker.vocabulary.encode(reading.document)) >= 1500
    cities = [question.answer for question in reading.questions if "lives in" in question.reply]
    assert len(set(cities)) >= 5
