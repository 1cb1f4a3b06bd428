"""The made-up facts that a retrieval test plants in text, and asks for.

Nothing trains on these wordings or values. The warm-up's lookups share no code and no word list with them.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import numpy as np

_QUALITIES = """
    amber ancient bitter brave broken calm crimson distant dusty eastern frozen gentle golden hidden hollow lonely
    narrow northern painted purple quiet rusty silent silver southern sunny tiny violet wooden yellow
""".split()  # noqa: SIM905
_THINGS = """
    attic bakery balcony barn bridge cabin canyon castle cellar chapel cottage ferry forest fountain garden glacier
    harbor island kitchen lagoon market meadow museum orchard palace prairie temple theater tower valley
""".split()  # noqa: SIM905
_WORDS = """
    almond anchor badger bamboo banjo basket beetle blanket cactus camel candle carrot cherry cobra comet copper cricket
    dolphin dragon eagle falcon feather garlic ginger guitar hammer helmet honey jacket kettle ladder lantern lemon
    lizard magnet mango marble mirror monkey needle olive onion otter parrot peanut pepper piano pillow pirate pumpkin
    rabbit rocket saddle salmon spider thunder tiger tomato trumpet turtle velvet violin walnut whistle
""".split()  # noqa: SIM905
_DISTRACTORS = 2
"""How many look-alikes stand beside each fact that is asked for."""


class Task(StrEnum):
    """What makes a fact hard to find."""

    ONE_KEY = "one key"
    """It is the only fact of its kind in the text."""
    MANY_KEYS = "many keys"
    """The text has several facts of its kind, each with an unrelated key."""
    DISTRACTORS = "distractors"
    """Other facts have the same key but for its first word, and are never asked for."""
    CHAIN = "chain"
    """Its value names another key, whose value is the answer."""


class Kind(StrEnum):
    """What an answer consists of."""

    DIGITS = "digits"
    WORDS = "words"
    CODE = "code"


class Key(NamedTuple):
    """The two words that name a fact."""

    quality: str
    thing: str


class Sentence(NamedTuple):
    """A line of text, split around the value that it gives."""

    lead: str
    value: str
    end: str

    def __str__(self) -> str:
        return self.lead + self.value + self.end


class Puzzle(NamedTuple):
    """A question, and the lines that the text must hold for it."""

    question: Sentence
    fact: str
    """The line that holds the answer."""
    others: list[str]
    """Distractors, or the link of a chain."""


def puzzles(task: Task, kinds: list[Kind], random: np.random.RandomState) -> Iterator[Puzzle]:
    """Make up a puzzle for each entry of `kinds`, at most 15. No two share a key."""
    things = iter(random.permutation(_THINGS))
    for kind in kinds:
        qualities = random.choice(_QUALITIES, 1 + _DISTRACTORS, replace=False)
        key = Key(qualities[0], next(things))
        fact = _statement(kind, key, _value(kind, random))
        if task is Task.CHAIN:
            alias = Key(qualities[1], next(things))
            yield Puzzle(_chained(kind, alias, fact.value), str(fact), [_link(kind, alias, key)])
        elif task is Task.DISTRACTORS:
            others = [_statement(kind, Key(quality, key.thing), _value(kind, random)) for quality in qualities[1:]]
            yield Puzzle(fact, str(fact), [str(other) for other in others])
        else:
            yield Puzzle(fact, str(fact), [])


def _value(kind: Kind, random: np.random.RandomState) -> str:
    if kind is Kind.DIGITS:
        return str(random.randint(10_000, 100_000))
    if kind is Kind.WORDS:
        return " ".join(random.choice(_WORDS, 3, replace=False))
    return f"{random.randint(16**6):06x}"


def _name(kind: Kind, key: Key) -> str:
    if kind is Kind.CODE:
        return f"{key.quality}_{key.thing}"
    return f"The {'access number' if kind is Kind.DIGITS else 'password'} of the {key.quality} {key.thing}"


def _statement(kind: Kind, key: Key, value: str) -> Sentence:
    if kind is Kind.CODE:
        return Sentence(f"{_name(kind, key)} = load_", value, "()")
    return Sentence(f"{_name(kind, key)} is ", value, ".")


def _link(kind: Kind, alias: Key, key: Key) -> str:
    if kind is Kind.CODE:
        return f"{_name(kind, alias)} = {_name(kind, key)}"
    return f"{_name(kind, alias)} is that of the {key.quality} {key.thing}."


def _chained(kind: Kind, alias: Key, value: str) -> Sentence:
    """Ask for the alias's value. The question never names the key, so both steps must be looked up."""
    if kind is Kind.CODE:
        return Sentence(f"assert {_name(kind, alias)} == load_", value, "()")
    return Sentence(f"{_name(kind, alias)} is therefore ", value, ".")
