"""Built-in documents: a town's maintenance log, with a code at each depth.

The other entries hold numbers too, so only reading the right line gives the answer.
"""

from collections.abc import Iterator
from random import Random

from k3_plugin.cli.eval_recall.conversation import DEPTHS, Conversation, Question

_PEOPLE = (
    "Amara",
    "Bastian",
    "Chloe",
    "Dmitri",
    "Esther",
    "Farid",
    "Greta",
    "Hiro",
    "Ines",
    "Joel",
)
_PLACES = (
    "the ferry landing",
    "the grain store",
    "the north bridge",
    "the clock tower",
    "the pump house",
    "the old library",
    "the tram depot",
    "the bath house",
    "the fish market",
    "the signal box",
    "the boat shed",
    "the observatory",
)
_THINGS = ("hinges", "roof tiles", "fuses", "floorboards", "lamps", "gutters", "window panes")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_ENTRIES = (
    "On {day}, {who} replaced {few} {things} at {place}.",
    "{who} inspected {place} and found the {things} in good order.",
    "Work order {many}, for the {things} at {place}, was put off until {day}.",
    "A delivery of {things} reached {place} {few} days late, and {who} signed for it.",
    "Rain kept {who} away from {place} for most of {day}.",
    "The council asked {who} why the {things} at {place} had cost so much.",
    "Invoice {many} covers the {few} hours that {who} spent at {place}.",
    "Neighbours of {place} complained about the noise, so {who} now starts later.",
)


def filler(characters: int, rng: Random) -> list[str]:
    entries: list[str] = []
    while characters > 0:
        entries.append(
            rng.choice(_ENTRIES).format(
                day=rng.choice(_DAYS),
                who=rng.choice(_PEOPLE),
                things=rng.choice(_THINGS),
                place=rng.choice(_PLACES),
                few=rng.randint(2, 40),
                many=rng.randint(10_000, 99_999),
            )
        )
        characters -= len(entries[-1]) + 1
    return entries


def conversations(length: int, characters: int, turns: int) -> Iterator[Conversation]:
    """One for each depth to start from, so that every depth is asked about at every turn."""
    for start in range(len(DEPTHS)):
        rng = Random(f"{length} {start}")
        places = rng.sample(_PLACES, len(DEPTHS))
        codes = rng.sample(range(100_000, 1_000_000), len(DEPTHS))
        facts = [
            f"The door code of {place} is now {code}."
            for place, code in zip(places, codes, strict=True)
        ]
        entries = filler(characters - len(" ".join(facts)), rng)
        count = len(entries)
        for depth, fact in reversed(list(zip(DEPTHS, facts, strict=True))):
            entries.insert(round(count * depth / 100), fact)
        questions = [
            Question(f"What is the door code of {place}?", str(code), depth)
            for place, code, depth in zip(places, codes, DEPTHS, strict=True)
        ]
        yield Conversation(" ".join(entries), (questions * 2)[start : start + turns], length)
