"""General: answer a question by searching and reading, one fact leading to the next."""

from abc import abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Annotated

from pydantic import Field

from k3.envs.answers import INSTRUCTION, Question, thought
from k3.envs.env import Content, Style
from k3.envs.library import Document, Library
from k3.envs.problems import read_questions
from k3.envs.toolbox import ToolEnv, ToolError, tool
from k3.envs.turns import call, say
from k3.envs.world import Fact, Riddle, riddle, world
from k3.errors import UserError
from k3.records.message import Message

HOPS = (2, 3, 5, 7)
RESULTS = 8
SNIPPET = 60
WORLDS = 2**32
RECENCY = "Newer documents override older ones, and questions are about the present."


class Reader(ToolEnv):
    """The tools of a library. `state["read"]` lists what the model has opened."""

    @abstractmethod
    def library(self, problem: Content) -> Library: ...

    def start(self, problem: Content) -> list[Message]:
        return super().start({**problem, "read": []})

    @tool
    def search(self, query: str, page: Annotated[int, Field(ge=1, le=100)] = 1) -> str:
        """Lists the documents that best match some words: id, title and how each begins."""
        library = self.library(self.state)
        hits = library.search(query, RESULTS, (page - 1) * RESULTS)
        found = ((number, library.documents[number]) for number in hits)
        return "\n".join(f"[{n}] {d.title}: {d.text[:SNIPPET]}" for n, d in found) or "nothing"

    @tool
    def read(self, id: int) -> str:
        """Shows a whole document."""
        documents = self.library(self.state).documents
        if not 0 <= id < len(documents):
            raise ToolError("no such document")
        self.state["read"].append(id)
        return f"{documents[id].title}\n\n{documents[id].text}"


def evidence(facts: Sequence[Fact], query: str = "") -> list[Content]:
    """Each with the words that someone who knows only the earlier facts would search for."""
    return [
        {"query": query or fact.subject, "sentence": fact.sentence, "document": fact.document}
        for fact in facts
    ]


def trail(posed: Riddle) -> list[Content]:
    return evidence(posed.clues, " ".join(c.value for c in posed.clues)) + evidence(posed.chain)


def look_up(library: Library, facts: Sequence[Content], style: Style) -> list[Message]:
    """Turns that page through each search until the document shows, and then read it."""
    learned: list[str] = []
    turns, opened = [], set()
    for fact in facts:
        query, number = fact["query"], fact["document"]
        if number not in opened:
            rank = library.search(query, len(library.documents)).index(number)
            why = thought([*learned[-2:], f"Look up {query}."], style)
            turns.append(call("search", why, query=query))
            turns += [call("search", query=query, page=n + 2) for n in range(rank // RESULTS)]
            turns.append(call("read", id=number))
            opened.add(number)
        learned.append(fact["sentence"])
    return turns


class Search(Reader, Question):
    levels = len(HOPS)
    max_turns = 100

    def __init__(self, level: int = 1, file: str | None = None) -> None:
        self.level, self.given = level, read_questions(file) if file else []
        pool = [Document(**d) for problem in self.given for d in problem["documents"]]
        if file and not pool:
            raise UserError(f"{file}: no question has `documents`, so there is nothing to search")
        self.pool = Library(list(dict.fromkeys(pool)))

    def library(self, problem: Content) -> Library:
        return self.pool if self.given else world(problem["world"], self.level > 2).library

    def generate(self, rng: Random) -> Content:
        if self.given:
            row = rng.choice(self.given)
            return {"question": row["question"], "answers": row["answers"]}
        seed = rng.randrange(WORLDS)
        known = world(seed, self.level > 2)
        posed = riddle(known, rng, HOPS[self.level - 1], unnamed=self.level > 3)
        outdated = posed.chain[0].subject
        for fact in posed.chain:
            key = outdated, fact.relation
            outdated = known.stale.get(key, known.facts[key].value)
        return {
            "world": seed,
            "question": f"Name {posed.phrase}.",
            "answers": [posed.chain[-1].value],
            "facts": trail(posed),
            "stale": outdated,
        }

    def prompt(self, problem: Content) -> list[Message]:
        system = f"Answer from the library, which you can search and read. {RECENCY} {INSTRUCTION}"
        return [Message("system", system), Message("user", problem["question"])]

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        if self.given:
            return []
        steps = [fact["sentence"] for fact in problem["facts"]]
        answer = say(self.written(problem["answers"][0]), thought(steps, style))
        return [*look_up(self.library(problem), problem["facts"], style), answer]

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        found = super().shortcuts(problem)
        if problem.get("stale") not in (None, *problem["answers"]):
            found["trust an outdated page"] = [say(self.written(problem["stale"]))]
        return found
