"""Writes the built-in documents: a town's maintenance log, with a door code at each depth.

The other entries hold numbers too, so only reading the right line gives the answer.
"""

from collections.abc import Iterator
from random import Random

from k3_plugin.cli.eval_recall.conversation import DEPTHS, Conversation, Question

_PLACES = (
    "the ferry landing, the grain store, the north bridge, the clock tower, the pump house, "
    "the old library, the tram depot, the bath house, the fish market, the signal box, "
    "the boat shed, the observatory"
)
_WORDS = {
    "day": "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday",
    "who": "Amara, Bastian, Chloe, Dmitri, Esther, Farid, Greta, Hiro, Ines, Joel",
    "things": "hinges, roof tiles, fuses, floorboards, lamps, gutters, window panes",
    "place": _PLACES,
}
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
    """Returns log entries that add up to about this many characters."""
    entries: list[str] = []
    while characters > 0:
        entry = rng.choice(_ENTRIES)
        words = {blank: rng.choice(choices.split(", ")) for blank, choices in _WORDS.items()}
        few, many = rng.randint(2, 40), rng.randint(10_000, 99_999)
        entries.append(entry.format(**words, few=few, many=many))
        characters -= len(entries[-1]) + 1
    return entries


def conversations(length: int, characters: int, turns: int) -> Iterator[Conversation]:
    """Yields one conversation for each depth, so that every turn asks about every depth."""
    for start in range(len(DEPTHS)):
        rng = Random(f"{length} {start}")
        places = rng.sample(_PLACES.split(", "), len(DEPTHS))
        codes = rng.sample(range(100_000, 1_000_000), len(DEPTHS))
        facts, questions = {}, []
        for place, code, depth in zip(places, codes, DEPTHS, strict=True):
            facts[depth] = f"The door code of {place} is now {code}."
            questions.append(Question(f"What is the door code of {place}?", str(code), depth))
        entries = filler(characters - len(" ".join(facts.values())), rng)
        count = len(entries)
        for depth, fact in reversed(facts.items()):
            entries.insert(round(count * depth / 100), fact)
        yield Conversation(" ".join(entries), (questions * 2)[start : start + turns], length)
