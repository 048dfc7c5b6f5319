"""Scores the demo model on text and pictures that it has not seen: python -m demo.evaluate"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random

from demo import MODEL, quiz
from demo.speaker import Speaker
from demo.text.facts import CITIES
from demo.text.schemas import SKIES, Json
from k3_plugin.serving.numerics import Numerics

# One trial, from a seed. Odd seeds think.
Trial = Callable[[Speaker, int], bool]


def recall(speaker: Speaker, seed: int, tokens: int, earliest: bool = False) -> bool:
    reading = quiz.reading(seed, tokens)
    question = Random(seed).choice(reading.questions[:5] if earliest else reading.questions)
    messages = reading.messages(question, "user" if seed % 4 < 2 else "system")
    return speaker.reply(messages, thinking=seed % 2 == 1).content == question.reply


def follow_up(speaker: Speaker, seed: int) -> bool:
    reading = quiz.reading(seed)
    *earlier, question = Random(seed).sample(reading.questions, 4)
    messages: list[Json] = [{"role": "system", "content": reading.document}]
    for asked in earlier:
        messages.append({"role": "user", "content": asked.text})
        messages.append({"role": "assistant", "content": asked.reply})
    messages.append({"role": "user", "content": question.text})
    return speaker.reply(messages, thinking=seed % 2 == 1).content == question.reply


def recall_as_json(speaker: Speaker, seed: int) -> bool:
    reading = quiz.reading(seed)
    question = Random(seed).choice(reading.questions)
    reply = speaker.reply(
        reading.messages(question), thinking=seed % 2 == 1, response_format=quiz.ANSWER_FORMAT
    )
    return reply.content == json.dumps({"answer": question.answer})


def recall_turn(speaker: Speaker, seed: int) -> bool:
    messages, question = quiz.conversation(seed)
    return speaker.reply(messages, thinking=seed % 2 == 1).content == question.reply


def use_tool(speaker: Speaker, seed: int) -> bool:
    rng = Random(seed)
    city, sky, degrees = rng.choice(CITIES), rng.choice(SKIES), rng.randrange(40)
    ask = partial(speaker.reply, tools=[quiz.WEATHER_TOOL], thinking=seed % 2 == 1)
    messages: list[Json] = [{"role": "user", "content": f"What is the weather in {city}?"}]
    call = (
        '<|open|>call tool="get_weather" index="1"<|sep|>'
        f'<|open|>argument key="city" type="string"<|sep|>{city}<|close|>'
    )
    called = call in ask(messages).xtml

    function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    report = json.dumps({"sky": sky, "temperature": degrees})
    messages.append({"role": "assistant", "tool_calls": [{"id": "1", "function": function}]})
    messages.append({"role": "tool", "tool_call_id": "1", "content": report})
    return called and ask(messages).content == f"It is {sky} and {degrees} degrees in {city}."


def name_colour(speaker: Speaker, seed: int, size: tuple[int, int] | None = None) -> bool:
    image, colour = quiz.picture(seed, size)
    parts = [{"type": "image"}, {"type": "text", "text": quiz.PICTURE_QUESTION}]
    reply = speaker.reply([{"role": "user", "content": parts}], [image], thinking=seed % 2 == 1)
    return reply.content == f"It is {colour}."


TRIALS: dict[str, Trial] = {
    **{
        f"Any fact in {tokens:,} tokens": partial(recall, tokens=tokens)
        for tokens in (300, 1000, 2000, 4000)
    },
    "One of the first five facts in 2,000 tokens": partial(recall, tokens=2000, earliest=True),
    "A fourth question on 1,500 tokens": follow_up,
    "An answer as JSON, on 1,500 tokens": recall_as_json,
    "A fact told six turns earlier": recall_turn,
    "A tool call, and the reply to its result": use_tool,
    "The colour of a picture, up to 240×240": name_colour,
    "The colour of a 1×1 picture": partial(name_colour, size=(1, 1)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument("--trials", type=int, default=100, help="for each line")
    parser.add_argument("--fp8-pages", action="store_true", help="keep MLA's cache in fp8")
    parser.add_argument("--bf16-state", action="store_true", help="keep KDA's state in bf16")
    args = parser.parse_args()
    numerics = Numerics(fp8_pages=args.fp8_pages, bf16_state=args.bf16_state)
    speaker = Speaker(args.model, numerics=numerics)
    for name, trial in TRIALS.items():
        right = sum(trial(speaker, seed) for seed in range(args.trials))
        print(f"{name}: {right} of {args.trials}", flush=True)


if __name__ == "__main__":
    main()
