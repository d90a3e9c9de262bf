"""Writes checkable questions from a corpus, along a graph of its concepts."""

import json
import logging
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from random import Random
from typing import Any, TypeVar

from k3.data.read.problems import VERSION
from k3.envs.answers import INSTRUCTION, answers_with, plain
from k3.envs.env import Content
from k3.envs.world import Article, Library, words
from k3.infer.client import LanguageModel, RequestRefused
from k3.records.message import Message
from k3.seeds import derive

# A language model that is asked for JSON.

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Writer:
    model: LanguageModel
    concurrency: int = 8

    def text(self, instruction: str, seed: int, **material: object) -> str:
        """The corpus goes in as JSON in a message of its own, apart from the instruction."""
        messages = [
            Message("system", instruction),
            Message("user", json.dumps(material, ensure_ascii=False)),
        ]
        try:
            return self.model(messages, seed=seed).text
        except RequestRefused as error:
            logging.getLogger(__name__).warning("a request is skipped: %s", error)
            return ""

    def fields(self, instruction: str, seed: int, **material: object) -> dict[str, Any]:
        """The first object in the reply, whatever fence or prose surrounds it; else nothing."""
        reply = self.text(instruction, seed, **material)
        for brace in re.finditer(r'\{\s*"', reply):
            try:
                return dict(json.JSONDecoder(strict=False).raw_decode(reply, brace.start())[0])
            except (ValueError, RecursionError):
                continue
        return {}

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(pool.map(work, items))


# The knowledge graph: a DAG whose edges lead from coarse concepts to finer ones.

PASSAGE_CHARACTERS = 1200
PASSAGES = 4
BRANCHES = 6
SHOWN_CONCEPTS = 60
LONGEST_NAME = 80

GROW = f"""You are mapping a corpus. You get `path`, concepts from broad to narrow (or \
none), some `passages`, and concepts that are `known` already. Name up to {BRANCHES} concepts that \
the passages treat and that are narrower than the last in the path; with no path, name broad \
subjects. Where a known concept fits, use its name. Reply with JSON: {{"concepts": ["…"]}}"""


@dataclass
class ConceptGraph:
    parents: dict[str, list[str]] = field(default_factory=dict)
    _names: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, parent: str | None) -> bool:
        """Whether it is new. A known one only gains the edge, unless that would close a cycle."""
        new = plain(name) not in self._names
        name = self._names.setdefault(plain(name), name)
        parents = self.parents.setdefault(name, [])
        if parent and parent not in parents and name not in self.lineage(parent):
            parents.append(parent)
        return new

    def lineage(self, *names: str) -> list[str]:
        """The concepts with all their ancestors, each after its parents."""
        found: dict[str, None] = {}

        def visit(name: str) -> None:
            if name not in found:
                for parent in self.parents[name]:
                    visit(parent)
                found[name] = None

        for name in names:
            visit(name)
        return list(found)


def passages(documents: Iterable[Article]) -> list[Article]:
    """Whole paragraphs where they fit, without repeats."""
    found = []
    for document in documents:
        pieces = [""]
        for paragraph in document.text.split("\n\n"):
            text = " ".join(paragraph.split())
            for part in (
                textwrap.wrap(text, PASSAGE_CHARACTERS)
                if len(text) > PASSAGE_CHARACTERS
                else [text]
            ):
                if len(pieces[-1]) + len(part) > PASSAGE_CHARACTERS:
                    pieces.append("")
                pieces[-1] = f"{pieces[-1]}\n{part}".strip()
        found += [Article(document.title, piece) for piece in pieces if piece]
    return list(dict.fromkeys(found))


def retrieve(library: Library, concepts: list[str], count: int) -> list[Article]:
    """The last concept must match; its ancestors only say which of its senses is meant."""
    own = library.search(concepts[-1], 4 * count)
    ranked = [n for n in library.search(" ".join(concepts[::-1]), 16 * count) if n in own]
    return [library.documents[n] for n in list(dict.fromkeys(ranked + own))[:count]]


def grow(library: Library, writer: Writer, size: int, seed: int) -> ConceptGraph:
    """Breadth first. Each round also reads a few passages at random, to find new subjects."""
    graph, rng = ConceptGraph(), Random(seed)
    frontier: list[str] = []

    def propose(job: tuple[str | None, list[Article], list[str]]) -> list[str]:
        parent, shown, known = job
        path, texts = graph.lineage(parent) if parent else [], [d.text for d in shown]
        reply = writer.fields(GROW, derive(seed, *texts), path=path, passages=texts, known=known)
        names = reply["concepts"] if isinstance(reply.get("concepts"), list) else []
        fit = (" ".join(n.split()) for n in names if isinstance(n, str) and len(n) <= LONGEST_NAME)
        return [name for name in fit if library.search(name, 1)][:BRANCHES]

    while len(graph.parents) < size:
        count = min(PASSAGES, len(library.documents))
        batch = frontier[: 1 + (size - len(graph.parents)) // 2]
        reads = [(name, retrieve(library, graph.lineage(name), PASSAGES)) for name in batch]
        known = Library([Article("", name) for name in graph.parents])
        jobs = [
            (parent, shown, _near(known, shown))
            for parent, shown in (
                *reads,
                *((None, rng.sample(library.documents, count)) for _ in range(3)),
            )
        ]
        frontier = frontier[len(batch) :]
        for (parent, *_), names in zip(jobs, writer.each(propose, jobs), strict=True):
            frontier += [n for n in names if len(graph.parents) < size and graph.add(n, parent)]
        if not frontier:
            break
    return graph


def _near(known: Library, shown: list[Article]) -> list[str]:
    lines = (line for document in shown for line in document.text.split(". "))
    numbers = dict.fromkeys(number for line in lines for number in known.search(line, 2))
    return [known.documents[number].text for number in numbers][:SHOWN_CONCEPTS]


# Questions from sampled concepts. One is kept only if its verifier can check it.

QUESTION_PASSAGES = 3
"""For each sampled concept."""
LONGEST_ANSWER = 6
"""In words: a longer one has too many right wordings to be compared."""
TRIES = 4
"""For each question that is wanted."""

WRITE = """Write one question about the `concepts`, from the `passages`. It should need facts from \
several passages if they allow that, and make sense to someone who has not seen them. It must have \
exactly one right answer, of a few words or a number, which a passage states. Reply with JSON: \
{"question": "…", "answer": "…", "quotes": ["each sentence that it rests on, copied exactly"]}"""
SOLVE = f"Answer the `question` from the `passages`. {INSTRUCTION}"

_POINTS_AT_THE_TEXT = re.compile(r"\b(the|this|these) (passages?|excerpts?|text)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Synthesized:
    problems: list[Content]
    rejected: Counter[str]


def write_questions(
    library: Library, graph: ConceptGraph, writer: Writer, count: int, seed: int
) -> Synthesized:
    kept: dict[str, Content] = {}
    rejected: Counter[str] = Counter()
    tried = 0
    while len(kept) < count and tried < TRIES * count:
        seeds = [
            derive(seed, tried + n) for n in range(min(count - len(kept), TRIES * count - tried))
        ]
        tried += len(seeds)
        for result in writer.each(lambda own: _attempt(library, graph, writer, own), seeds):
            if isinstance(result, str):
                rejected[result] += 1
            elif kept.setdefault(words(result["question"]), result) is not result:
                rejected["asked before"] += 1
    return Synthesized(list(kept.values()), rejected)


def _attempt(library: Library, graph: ConceptGraph, writer: Writer, seed: int) -> Content | str:
    """A problem, or why there is none."""
    rng = Random(seed)
    concepts = [first := rng.choice(list(graph.parents))]
    siblings = [
        n for n, above in graph.parents.items() if n != first and {*above} & {*graph.parents[first]}
    ]
    if siblings and rng.random() < 0.5:
        concepts.append(rng.choice(siblings))
    found = [retrieve(library, graph.lineage(name), 3 * QUESTION_PASSAGES) for name in concepts]
    shown = list(
        dict.fromkeys(
            d for some in found for d in rng.sample(some, min(QUESTION_PASSAGES, len(some)))
        )
    )
    texts, lineage = [document.text for document in shown], graph.lineage(*concepts)
    match writer.fields(WRITE, seed, concepts=lineage, passages=texts):
        case {
            "question": str(question),
            "answer": str() | int() | float() as given,
            "quotes": [*quotes],
        }:
            answer = str(given).strip()
        case _:
            return "not the JSON that was asked for"
    if fault := _fault(question, answer, list(map(str, quotes)), texts):
        return fault
    if not answers_with(writer.text(SOLVE, seed, question=question, passages=texts), [answer]):
        return "the verifier refuses a second reading's answer"
    return {
        "k3_version": VERSION,
        "question": question.strip(),
        "answer": answer,
        "quotes": quotes,
        "concepts": lineage,
        "documents": [asdict(document) for document in shown],
    }


def _fault(question: str, answer: str, quotes: list[str], texts: list[str]) -> str | None:
    def holds(text: str, part: str) -> bool:
        return bool(words(part)) and f" {words(part)} " in f" {words(text)} "

    if not words(question) or _POINTS_AT_THE_TEXT.search(question):
        return "the question does not stand alone"
    if len(answer.split()) > LONGEST_ANSWER or plain(answer) in ("yes", "no", "true", "false"):
        return "the answer is too long, or can be guessed"
    if not all(any(holds(text, quote) for text in texts) for quote in quotes):
        return "a quotation is not in the corpus"
    if not any(holds(quote, plain(answer)) for quote in quotes):
        return "no quotation states the answer"
    return "the question gives its answer away" if holds(question, plain(answer)) else None
