"""Documents: facts scattered through sentences that say nothing."""

import re
from collections.abc import Sequence
from random import Random
from string import ascii_lowercase
from typing import NamedTuple

from demo.text.facts import KINDS, NAMES, Fact, Kind, draw_facts, phrases, words

_OPENERS = phrases("""As it happens, | These days | Everyone knows that | The records show that |
    It is said that | Of course, | Meanwhile, | By all accounts, | We heard that""")
_TIMES = phrases("""In the morning | Late that evening | On market day | After the storm |
    Before dawn | All through the winter | Once a week | At noon | During the harvest""")
_ADJECTIVES = words("old quiet narrow busy empty little ancient crowded wide dusty famous new")
_PLACES = words("""bridge market harbour library garden station mill square tower road school
    orchard river hall museum valley""")
_THINGS = words("letters baskets maps books lamps chairs boxes tools flowers coats ropes bells")
_HANDLED = words("carried counted mended sold found borrowed sorted painted collected left")
_WENT = phrases("walked to | hurried past | waited near | came back from | wrote about | visited")
_CROWDS = phrases("the children | some visitors | the neighbours | a few traders | two strangers")
_STATES = phrases("""was closed for repairs | stood silent | was full of people | needed paint |
    looked smaller than before | lay under a thin mist | was open to all""")


class Document(NamedTuple):
    text: str
    facts: list[Fact]  # in the order of the text


def write_document(
    rng: Random, length: int, density: float = 0.4, noise: float = 0, kinds: Sequence[Kind] = KINDS
) -> Document:
    """At least `length` words and stops. `density` of its sentences are facts."""
    waiting = draw_facts(rng, max(2, round(length * density / 9)), kinds)
    names = [fact.name for fact in waiting if fact.name]
    facts: list[Fact] = []
    text = ""
    while length > 0 or not facts:
        if waiting and rng.random() < density:
            facts.append(waiting.pop())
            opener = f"{rng.choice(_OPENERS)} " if rng.random() < 0.2 else ""
            sentence = f"{opener}{facts[-1].statement(rng)}."
        elif rng.random() < noise:
            sentence = f"{gibberish(rng)}."
        else:
            sentence = filler(rng, rng.choice(names))
        text += sentence + ("\n\n" if rng.random() < 0.12 else " ")
        length -= len(re.findall(r"\w+|\.", sentence))
    return Document(text.strip(), facts)


def filler(rng: Random, name: str | None = None) -> str:
    pick = rng.choice
    who = pick([name or pick(NAMES), pick(_CROWDS)])
    place = f"the {pick(_ADJECTIVES)} {pick(_PLACES)}"
    clause = pick(
        [
            f"{who} {pick(_WENT)} {place}",
            f"{who} {pick(_HANDLED)} the {pick(_THINGS)} near {place}",
            f"{place} {pick(_STATES)}",
            f"{place} {pick(_STATES)}, so {who} {pick(_WENT)} the {pick(_PLACES)}",
        ]
    )
    return f"{pick(_TIMES)} {clause}." if rng.random() < 0.4 else f"{capitalised(clause)}."


def gibberish(rng: Random) -> str:
    """Stands for real words outside the vocabulary, which also fall apart into short tokens."""

    def word() -> str:
        if rng.random() < 0.4:
            return rng.choice(words("the a of for to in is and with you it me how what why do"))
        letters = rng.choices(ascii_lowercase + "aeiou" * 3 + "tnsr" * 2, k=rng.randint(2, 7))
        return "".join(letters)

    return capitalised(" ".join(word() for _ in range(rng.randint(1, 6))))


def capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
