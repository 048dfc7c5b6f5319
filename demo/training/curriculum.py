"""What each step trains on, and how fast."""

from random import Random
from typing import NamedTuple

from demo.text import dialogues
from demo.text.dialogues import Dialogue


class Stage(NamedTuple):
    steps: int
    tokens: int  # a step takes dialogues until it has this many
    lengths: tuple[int, int]  # of documents
    drills: float  # the share of dialogues that only restate a document
    readings: float  # the share that asks about one
    json_answers: float = 0  # short skills make up the rest


# Look-up is found on short, dense text, and then stretched.
STAGES = (
    Stage(300, 1200, (20, 120), 0.8, 0.05),
    Stage(900, 2000, (30, 300), 0.15, 0.3),
    Stage(800, 3000, (60, 1400), 0.01, 0.2, 0.2),
    Stage(700, 4500, (400, 2800), 0.0, 0.15, 0.2),
)
STEPS = sum(stage.steps for stage in STAGES)
_WARM_UP, _GUIDED, _COOL_DOWN = 20, 800, 1400
# From here on the experts are rounded to MXFP4 in the forward pass.
QUANTISED_FROM = STEPS - 1000


def stage_at(step: int) -> Stage:
    for stage in STAGES:
        if (step := step - stage.steps) <= 0:
            break
    return stage


def pace_at(step: int) -> float:
    return min(1, step / _WARM_UP, (STEPS + 1 - step) / _COOL_DOWN)


def guidance_at(step: int) -> float:
    return max(0, 1 - step / _GUIDED)


def draw_dialogue(rng: Random, stage: Stage) -> Dialogue:
    chance, length = rng.random(), rng.randint(*stage.lengths)
    if chance < stage.drills:
        return dialogues.drill(rng, length)
    if chance < stage.drills + stage.readings:
        # Short documents teach the form of an answer at a fraction of the cost.
        return dialogues.reading(rng, length if rng.random() < 0.6 else rng.randint(20, 150))
    if chance < stage.drills + stage.readings + stage.json_answers:
        return dialogues.answering_as_json(rng)
    skills = [dialogues.telling, dialogues.chatting, dialogues.calling, dialogues.looking]
    return rng.choices(skills, [2, 2, 2, 3])[0](rng)
