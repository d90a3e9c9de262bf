"""The knowledge graph: a DAG whose edges lead from coarse concepts to finer ones."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from random import Random

from k3.envs.answers import plain
from k3.envs.library import Document, Library
from k3.envs.synthesis.writer import Writer
from k3.seeds import derive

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
class Graph:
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


def passages(documents: Iterable[Document]) -> list[Document]:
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
        found += [Document(document.title, piece) for piece in pieces if piece]
    return list(dict.fromkeys(found))


def retrieve(library: Library, concepts: list[str], count: int) -> list[Document]:
    """The last concept must match; its ancestors only say which of its senses is meant."""
    own = library.search(concepts[-1], 4 * count)
    ranked = [n for n in library.search(" ".join(concepts[::-1]), 16 * count) if n in own]
    return [library.documents[n] for n in list(dict.fromkeys(ranked + own))[:count]]


def grow(library: Library, writer: Writer, size: int, seed: int) -> Graph:
    """Breadth first. Each round also reads a few passages at random, to find new subjects."""
    graph, rng = Graph(), Random(seed)
    frontier: list[str] = []

    def propose(job: tuple[str | None, list[Document], list[str]]) -> list[str]:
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
        known = Library([Document("", name) for name in graph.parents])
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


def _near(known: Library, shown: list[Document]) -> list[str]:
    lines = (line for document in shown for line in document.text.split(". "))
    numbers = dict.fromkeys(number for line in lines for number in known.search(line, 2))
    return [known.documents[number].text for number in numbers][:SHOWN_CONCEPTS]
