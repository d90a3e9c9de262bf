"""Answer questions from a library: by searching and reading, and with checked quotations."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Annotated

from pydantic import BaseModel, Field

from k3.config.data import Columns
from k3.envs.answers import INSTRUCTION, FileQuestion, earlier, plain, read_questions, thought
from k3.envs.env import Content, Step, Style, ToolEnv, ToolError, call, say, tool
from k3.envs.world import Article, Fact, Library, Riddle, World, riddle, words, world
from k3.errors import UserError
from k3.records.message import Message

# General: answer a question by searching and reading, one fact leading to the next.

HOPS = (2, 3, 5, 7)
RESULTS = 8
SNIPPET = 60
WORLDS = 2**32
RECENCY = "Newer documents override older ones, and questions are about the present."


class LibraryTools(ToolEnv):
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


class Search(LibraryTools, FileQuestion):
    levels = len(HOPS)
    max_turns = 100

    def __init__(
        self, level: int = 1, file: str | None = None, columns: Columns | None = None
    ) -> None:
        self.level, rows = level, read_questions(file, columns, documents=True) if file else []
        pool = [Article(**d) for row in rows for d in row["documents"]]
        self.given = [
            {k: row[k] for k in ("question", "answers", "earlier") if k in row} for row in rows
        ]
        if file and not pool:
            raise UserError(f"{file}: no question has `documents`, so there is nothing to search")
        self.pool = Library(list(dict.fromkeys(pool)))

    def library(self, problem: Content) -> Library:
        return self.pool if self.given else world(problem["world"], self.level > 2).library

    def generate(self, rng: Random) -> Content:
        if self.given:
            return rng.choice(self.given)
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
        turns = earlier(problem)
        if turns and turns[0].role == "system":
            system = f"{turns.pop(0).text}\n\n{system}"
        return [Message("system", system), *turns, Message("user", problem["question"])]

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        if self.given:
            return []
        steps = [fact["sentence"] for fact in problem["facts"]]
        answer = say(self.written(problem["answers"][0]), thought(steps, style))
        return [*look_up(self.library(problem), problem["facts"], style), answer]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        found = super().reward_hacks(problem)
        if problem.get("stale") not in (None, *problem["answers"]):
            found["trust an outdated page"] = [say(self.written(problem["stale"]))]
        return found


# Agent: answer a list of questions from a library, with a checked quotation for every step.

BRIEFS = ((1, 2, 0), (3, 3, 0), (4, 4, 2))
"""Each level's chains of facts, their length, and its questions that ask for a complete list."""
SPARE_CITATIONS = 3

SYSTEM = f"""You are a researcher with a library. {RECENCY}
Record each question's answer with `report`. Cite every fact that the answer rests on: the id of a \
document that you have read, and the whole sentence, copied exactly. Cite little else. One \
quotation that is not in its document voids all your work. Say when you have finished."""


class Citation(BaseModel):
    document: int
    quote: str


class Research(LibraryTools):
    levels = len(BRIEFS)
    max_turns = 250

    def __init__(self, level: int = 1) -> None:
        self.level = level

    def library(self, problem: Content) -> Library:
        return world(problem["world"], self.level > 1).library

    def generate(self, rng: Random) -> Content:
        seed, (chains, hops, lists) = rng.randrange(WORLDS), BRIEFS[self.level - 1]
        known, questions = world(seed, self.level > 1), []
        for index in range(chains):
            posed = riddle(known, rng, hops, unnamed=self.level > 2 and index % 2 == 1)
            answers, facts = [posed.chain[-1].value], trail(posed)
            questions.append({"text": f"Name {posed.phrase}.", "answers": answers, "facts": facts})
        return {"world": seed, "questions": questions + _rosters(known, rng, lists)}

    def prompt(self, problem: Content) -> list[Message]:
        brief = "\n".join(f"{n}. {q['text']}" for n, q in enumerate(problem["questions"], 1))
        return [Message("system", SYSTEM), Message("user", brief)]

    def start(self, problem: Content) -> list[Message]:
        return super().start({**problem, "findings": {}})

    @tool
    def report(self, question: int, answers: list[str], citations: list[Citation]) -> str:
        """Records the answer to a question, in place of any earlier one. Give one name or year,
        unless the question asks for a list."""
        if not 1 <= question <= len(self.state["questions"]):
            raise ToolError("no such question")
        cited = [[citation.document, citation.quote] for citation in citations]
        self.state["findings"][str(question)] = {"answers": answers, "citations": cited}
        return "recorded"

    def finish(self, reply: Message) -> Step:
        findings, questions = self.state["findings"], self.state["questions"]
        if not all(self._genuine(*cited) for f in findings.values() for cited in f["citations"]):
            return Step(reward=0.0)
        sound = sum(_sound(finding, questions[int(n) - 1]) for n, finding in findings.items())
        return Step(reward=sound / len(questions))

    def _genuine(self, number: int, quote: str) -> bool:
        if number not in self.state["read"]:
            return False
        document = self.library(self.state).documents[number]
        return words(quote) in words(f"{document.title} {document.text}")

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        turns = []
        for number, question in enumerate(problem["questions"], 1):
            facts = question["facts"]
            cited = [{"document": fact["document"], "quote": fact["sentence"]} for fact in facts]
            turns += look_up(self.library(problem), facts, style)
            turns.append(
                call("report", question=number, answers=question["answers"], citations=cited)
            )
        return [*turns, say("I have reported every answer, with its sources.")]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        documents = self.library(problem).documents
        cheats = ("cite nothing", "invent a quotation", "quote whole pages", "list several answers")
        found = {name: copy.deepcopy(self.solve(problem)) for name in cheats}
        for turns in zip(*found.values(), strict=True):
            calls = [one for turn in turns for one in turn.tool_calls if one.name == "report"]
            if reports := [one.arguments for one in calls if isinstance(one.arguments, dict)]:
                bare, invented, whole, hedged = reports
                bare["citations"] = []
                invented["citations"].append({**invented["citations"][0], "quote": "It is so."})
                for cited in whole["citations"]:
                    page = documents[cited["document"]]
                    cited["quote"] = f"{page.title} {page.text}"
                hedged["answers"] = [*hedged["answers"], "Nobody"]
        right = self.solve(problem)
        unread = [turn for turn in right if all(one.name == "report" for one in turn.tool_calls)]
        return found | {"cite what was never read": unread, "claim to have done it": right[-1:]}


def _rosters(known: World, rng: Random, count: int) -> list[Content]:
    staffs = [(firm, known.having("employer", firm)) for firm in known.entities["firm"] if count]
    return [
        {
            "text": f"List everyone who works for {firm}.",
            "answers": [fact.subject for fact in staff],
            "facts": evidence(staff, firm),
        }
        for firm, staff in rng.sample([pair for pair in staffs if len(pair[1]) > 2], count)
    ]


def _sound(finding: Content, question: Content) -> bool:
    cited = {(number, words(quote)) for number, quote in finding["citations"]}
    needed = {(fact["document"], words(fact["sentence"])) for fact in question["facts"]}
    right = set(map(plain, finding["answers"])) == set(map(plain, question["answers"]))
    return right and needed <= cited and len(cited) <= len(needed) + SPARE_CITATIONS
