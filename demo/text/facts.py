"""What can be known about a person, and the ways to say it and to ask for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def phrases(text: str) -> tuple[str, ...]:
    return tuple(" ".join(phrase.split()) for phrase in text.split("|"))


NAMES = words("""
    Alice Amir Anna Ben Bob Bruno Carla Carol Chen Clara David Diego Elena Emma Eric Eva Felix
    Frank Grace Hana Hugo Ines Ivan Jack James Julia Kai Kate Lena Leo Lucy Maria Maya Mei Nina
    Noah Olga Omar Paul Priya Ravi Rosa Sam Sara Tom Vera Yuki Zoe
""")
CITIES = words("""
    Athens Beijing Berlin Boston Cairo Chicago Delhi Dubai Dublin Geneva Havana Lagos Lima Lisbon
    London Madrid Moscow Mumbai Nairobi Oslo Paris Prague Quito Rome Seattle Seoul Shanghai Sydney
    Tokyo Toronto Vienna Warsaw
""")
COLOURS = words("red orange yellow green blue purple")


@dataclass(frozen=True, eq=False)
class Kind:
    """In a template, {n} is the person and {v} the value. The first statement is the reply."""

    noun: str
    values: tuple[str, ...]
    statements: tuple[str, ...]
    questions: tuple[str, ...]
    own_statements: tuple[str, ...]
    own_questions: tuple[str, ...]
    own_reply: str


KINDS = (
    Kind(
        "city",
        CITIES,
        phrases("""{n} lives in {v} | {n} has a small flat in {v} | {n} moved to {v} last year |
            {n} has settled in {v} | {n}'s home is in {v} | {n} now rents a house in {v}"""),
        phrases("""Where does {n} live | Which city does {n} live in | What is {n}'s city |
            In which city does {n} live | Where is {n}'s home | What city does {n} live in"""),
        phrases("I live in {v} | My home is in {v} | I moved to {v} last year"),
        phrases("Where do I live | Which city do I live in | Where is my home"),
        "You live in {v}",
    ),
    Kind(
        "pet",
        words("""cat dog rabbit parrot hamster turtle goat horse duck frog lizard snake pony mouse
            goldfish canary ferret pig donkey hedgehog crab spider lamb goose"""),
        phrases("""{n} keeps a {v} | {n} has a pet {v} | {n} looks after a {v} |
            {n}'s pet is a {v} | {n} adopted a young {v} in the spring | {n} has a {v}"""),
        phrases("""What pet does {n} keep | What pet does {n} have | What is {n}'s pet |
            Which animal does {n} keep | Which pet does {n} have"""),
        phrases("I keep a {v} | My pet is a {v} | I have a pet {v} | I have a {v}"),
        phrases("What pet do I keep | What pet do I have | What is my pet"),
        "You keep a {v}",
    ),
    Kind(
        "job",
        words("""baker doctor teacher farmer pilot nurse lawyer painter sailor tailor plumber chef
            dentist driver writer singer banker butcher judge miner potter barber dancer vet"""),
        phrases("""{n} works as a {v} | {n} is a {v} by trade | {n} earns a living as a {v} |
            {n} found work as a {v} | {n} has been a {v} for many years | {n} is a {v}"""),
        phrases("""What is {n}'s job | What does {n} do for a living | What job does {n} have |
            What does {n} work as | What is {n}'s trade"""),
        phrases("I work as a {v} | I am a {v} | I earn a living as a {v}"),
        phrases("What is my job | What do I do for a living | What job do I have"),
        "You work as a {v}",
    ),
    Kind(
        "code",
        tuple(map(str, range(10, 100))),
        phrases("""{n}'s code is {v} | {n} opens the gate with the code {v} |
            {n} was given the code {v} | {n} has the code {v} | {n}'s door code is {v}"""),
        phrases("""What is {n}'s code | Which code does {n} have | What code does {n} use |
            What is the code of {n} | What is {n}'s door code"""),
        phrases("My code is {v} | My door code is {v} | I was given the code {v}"),
        phrases("What is my code | Which code do I have | What is my door code"),
        "Your code is {v}",
    ),
    Kind(
        "password",
        words("""maple velvet comet pepper falcon marble cactus thunder walnut lantern pickle
            saddle tulip violin waffle zebra anchor banjo cobalt dragon ember fossil ginger
            harpoon igloo jigsaw kettle lemon magnet nutmeg oyster pumpkin"""),
        phrases("""{n}'s password is {v} | {n} chose the password {v} |
            {n} uses {v} as a password | {n} logs in with the password {v} |
            {n}'s secret word is {v}"""),
        phrases("""What is {n}'s password | Which password does {n} use |
            What password did {n} choose | What is {n}'s secret word"""),
        phrases("My password is {v} | My secret word is {v} | I chose the password {v}"),
        phrases("What is my password | Which password do I use | What is my secret word"),
        "Your password is {v}",
    ),
)
VALUES = tuple(value for kind in KINDS for value in kind.values)
OWN_NAME = Kind(
    "name",
    NAMES,
    (),
    (),
    phrases("My name is {v} | Call me {v} | I am called {v} | Hello, my name is {v}"),
    phrases("What is my name | What am I called"),
    "Your name is {v}",
)


class Fact(NamedTuple):
    name: str | None  # None is the user
    kind: Kind
    value: str

    def statement(self, rng: Random) -> str:
        kind = self.kind
        return self._fill(rng.choice(kind.statements if self.name else kind.own_statements))

    def question(self, rng: Random) -> str:
        kind = self.kind
        return self._fill(rng.choice(kind.questions if self.name else kind.own_questions)) + "?"

    def reply(self) -> str:
        return self._fill(self.kind.statements[0] if self.name else self.kind.own_reply) + "."

    def thought(self) -> str:
        owner = self.name or "the user"
        return f"I look for {owner}'s {self.kind.noun} and find {self.value}."

    def _fill(self, template: str) -> str:
        return template.format(n=self.name, v=self.value)


def draw_facts(rng: Random, count: int, kinds: Sequence[Kind] = KINDS) -> list[Fact]:
    """Facts share people and kinds, so neither the name nor the kind alone gives an answer."""
    fewest = -(-count // len(kinds))
    names = rng.sample(NAMES, min(len(NAMES), rng.randint(fewest, 2 * fewest + 1)))
    pairs = [(name, kind) for name in names for kind in kinds]
    chosen = rng.sample(pairs, min(count, len(pairs)))
    return [Fact(name, kind, rng.choice(kind.values)) for name, kind in chosen]


def draw_own_facts(rng: Random, count: int) -> list[Fact]:
    kinds = rng.sample([*KINDS, OWN_NAME], count)
    return [Fact(None, kind, rng.choice(kind.values)) for kind in kinds]
