"""A made-up encyclopedia of people, firms and towns, with BM25 search over it."""

import re
import sqlite3
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from random import Random

# Names for made-up worlds.

FIRST_NAMES = """
Abel Amara Anton Asha Bao Bianca Boris Carmen Chidi Clara Dara Diego Edith Elias Emeka Farah Felix
Freya Goran Greta Hana Hugo Imani Ines Ivan Jamal Jonas Julia Kenji Kofi Lars Leila Lucia Malik Mara
Mateo Mei Nadia Nikos Noor Olga Omar Oscar Paola Pavel Priya Quinn Rafael Rania Rosa Sami Sanjay
Selma Tariq Tessa Tomas Uma Vera Viktor Wanda Xavier Yara Yusuf Zofia
""".split()  # noqa: SIM905

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def coined(rng: Random, count: int) -> list[str]:
    """Different words that no model can have met."""
    words: dict[str, None] = {}
    while len(words) < count:
        words[("".join(rng.choices(_SYLLABLES, k=3)) + rng.choice("lnrsth")).capitalize()] = None
    return list(words)


# Documents, and BM25 search over them by SQLite's full-text index.

MAX_WORDS = 64


@dataclass(frozen=True)
class Article:
    title: str
    text: str


class Library:
    def __init__(self, documents: Sequence[Article]) -> None:
        self.documents, self._lock = documents, threading.Lock()
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.execute(
            "CREATE VIRTUAL TABLE pages USING fts5(title, text, content='', tokenize='porter')"
        )
        rows = ((number, d.title, d.text) for number, d in enumerate(documents))
        self._index.executemany("INSERT INTO pages(rowid, title, text) VALUES (?, ?, ?)", rows)

    def search(self, query: str, count: int, skip: int = 0) -> list[int]:
        """The best documents' numbers. The query is words, never the index's own syntax."""
        terms = list(dict.fromkeys(words(query).split()))[:MAX_WORDS]
        if not terms:
            return []
        with self._lock:
            found = self._index.execute(
                "SELECT rowid FROM pages WHERE pages MATCH ? "
                "ORDER BY bm25(pages, 4, 1), rowid LIMIT ? OFFSET ?",
                (" OR ".join(f'"{word}"' for word in terms), count, skip),
            )
            return [number for (number,) in found]


def words(text: str) -> str:
    """For comparing quotations, whatever their case, spacing and punctuation."""
    return " ".join(re.findall(r"[^\W_]+", text.lower()))


# A made-up encyclopedia of people, firms and towns, with news that overtakes some of its pages.

SIZES = {"person": 150, "firm": 40, "town": 24}
NEWS = 90


@dataclass(frozen=True)
class Relation:
    subject: str
    target: str
    """A kind of entity, or `year`."""
    phrase: str
    sentences: tuple[str, ...]
    news: str = ""


RELATIONS = {
    "birthplace": Relation(
        "person",
        "town",
        "the town in which {} was born",
        ("{} was born in {}.", "{} is a native of {}."),
    ),
    "employer": Relation(
        "person",
        "firm",
        "the firm for which {} works",
        ("{} works for {}.", "{} is on the staff of {}."),
        "{} has taken a new job, at {}.",
    ),
    "teacher": Relation(
        "person", "person", "the teacher of {}", ("{} studied under {}.", "{} was a pupil of {}.")
    ),
    "birth": Relation(
        "person", "year", "the year in which {} was born", ("{} was born in the year {}.",)
    ),
    "founder": Relation(
        "firm", "person", "the founder of {}", ("{} was founded by {}.", "{} owes its start to {}.")
    ),
    "seat": Relation(
        "firm",
        "town",
        "the town in which {} is based",
        ("{} is based in {}.", "{} has its head office in {}."),
        "{} has moved its head office to {}.",
    ),
    "supplier": Relation(
        "firm",
        "firm",
        "the supplier of {}",
        ("{} buys its parts from {}.", "{} is supplied by {}."),
        "{} has changed its supplier to {}.",
    ),
    "mayor": Relation(
        "town",
        "person",
        "the mayor of {}",
        ("{} is governed by its mayor, {}.", "The mayor of {} is {}."),
        "{} has elected a new mayor, {}.",
    ),
    "charter": Relation(
        "town", "year", "the year in which {} got its charter", ("{} got its charter in {}.",)
    ),
}


@dataclass(frozen=True)
class Fact:
    subject: str
    relation: str
    value: str
    sentence: str
    document: int


@dataclass(frozen=True)
class World:
    entities: dict[str, list[str]]
    documents: list[Article]
    facts: dict[tuple[str, str], Fact]
    """The latest word on each subject and relation."""
    stale: dict[tuple[str, str], str]
    """What a page still says, where news has overtaken it."""

    @cached_property
    def library(self) -> Library:
        return Library(self.documents)

    def follow(self, rng: Random, start: str, kind: str, hops: int) -> list[Fact] | None:
        """A chain of facts that meets no entity twice."""
        chain, seen = [], {start}
        for left in reversed(range(hops)):
            names = [
                n
                for n, r in RELATIONS.items()
                if r.subject == kind and not (left and r.target == "year")
            ]
            fact = self.facts[start, rng.choice(names)]
            if fact.value in seen:
                return None
            chain.append(fact)
            start, kind = fact.value, RELATIONS[fact.relation].target
            seen.add(start)
        return chain

    def having(self, relation: str, value: str) -> list[Fact]:
        return [f for f in self.facts.values() if (f.relation, f.value) == (relation, value)]


@dataclass(frozen=True)
class Riddle:
    phrase: str
    clues: list[Fact]
    """What tells who the first subject is, if the phrase does not name it."""
    chain: list[Fact]


@lru_cache(maxsize=256)
def world(seed: int, news: bool) -> World:
    rng = Random(seed)
    words = coined(rng, 40 + SIZES["firm"] + SIZES["town"])
    # Few family names, so that a careless search finds a namesake.
    people = rng.sample([(a, b) for a in FIRST_NAMES for b in words[:40]], SIZES["person"])
    trades = ("Works", "Mills", "Optics", "Freight")
    entities = {
        "person": [" ".join(name) for name in people],
        "firm": [f"{word} {rng.choice(trades)}" for word in words[40 : 40 + SIZES["firm"]]],
        "town": words[-SIZES["town"] :],
        "year": [str(year) for year in range(1900, 2000)],
    }
    built = World(entities, [], {}, {})
    numbers = list(range(sum(SIZES.values()) + NEWS * news))
    rng.shuffle(numbers)
    pages: dict[int, Article] = {}

    def state(subject: str, name: str, sentence: str, number: int) -> str:
        old = built.facts.get((subject, name))
        taken = (subject, old.value if old else None)
        value = next(v for v in rng.sample(entities[RELATIONS[name].target], 3) if v not in taken)
        if old:
            built.stale.setdefault((subject, name), old.value)
        fact = built.facts[subject, name] = Fact(
            subject, name, value, sentence.format(subject, value), number
        )
        return fact.sentence

    for kind in SIZES:
        own = [name for name, relation in RELATIONS.items() if relation.subject == kind]
        for subject in entities[kind]:
            number = numbers.pop()
            sentences = [state(subject, n, rng.choice(RELATIONS[n].sentences), number) for n in own]
            rng.shuffle(sentences)
            pages[number] = Article(subject, " ".join(["Last revised in 2030.", *sentences]))
    changing = [name for name, relation in RELATIONS.items() if relation.news]
    for day, number in enumerate(numbers):
        name = rng.choice(changing)
        subject = rng.choice(entities[RELATIONS[name].subject])
        date = f"2031-{day // 8 + 1:02}-{day % 8 * 3 + 1:02}"
        pages[number] = Article(
            f"News of {date}", state(subject, name, RELATIONS[name].news, number)
        )
    built.documents.extend(page for _, page in sorted(pages.items()))
    return built


def riddle(known: World, rng: Random, hops: int, *, unnamed: bool) -> Riddle:
    while True:
        kind = "person" if unnamed else rng.choice(list(SIZES))
        phrase = start = rng.choice(known.entities[kind])
        clues = [known.facts[start, name] for name in ("birthplace", "employer") if unnamed]
        if clues:
            phrase = f"the native of {clues[0].value} who works for {clues[1].value}"
            alike = [{f.subject for f in known.having(c.relation, c.value)} for c in clues]
            if len(alike[0] & alike[1]) > 1:
                continue
        chain = known.follow(rng, start, kind, hops)
        if chain and not any(fact.value in phrase for fact in chain):
            for fact in chain:
                phrase = RELATIONS[fact.relation].phrase.format(phrase)
            return Riddle(phrase, clues, chain)
