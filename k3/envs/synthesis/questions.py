"""Questions from sampled concepts. One is kept only if its verifier can check it."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from random import Random

from k3.envs.answers import INSTRUCTION, answers_with, plain
from k3.envs.env import Content
from k3.envs.library import Library, words
from k3.envs.problems import VERSION
from k3.envs.synthesis.graph import Graph, retrieve
from k3.envs.synthesis.writer import Writer
from k3.seeds import derive

PASSAGES = 3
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
class Harvest:
    problems: list[Content]
    rejected: Counter[str]


def write_questions(
    library: Library, graph: Graph, writer: Writer, count: int, seed: int
) -> Harvest:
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
    return Harvest(list(kept.values()), rejected)


def _attempt(library: Library, graph: Graph, writer: Writer, seed: int) -> Content | str:
    """A problem, or why there is none."""
    rng = Random(seed)
    concepts = [first := rng.choice(list(graph.parents))]
    siblings = [
        n for n, above in graph.parents.items() if n != first and {*above} & {*graph.parents[first]}
    ]
    if siblings and rng.random() < 0.5:
        concepts.append(rng.choice(siblings))
    found = [retrieve(library, graph.lineage(name), 3 * PASSAGES) for name in concepts]
    shown = list(
        dict.fromkeys(d for some in found for d in rng.sample(some, min(PASSAGES, len(some))))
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
