"""Agent: answer a list of questions from a library, with a checked quotation for every step."""

import copy
from random import Random

from pydantic import BaseModel

from k3.envs.answers import plain
from k3.envs.env import Content, Step, Style
from k3.envs.library import Library, words
from k3.envs.search import RECENCY, WORLDS, Reader, evidence, look_up, trail
from k3.envs.toolbox import ToolError, tool
from k3.envs.turns import call, say
from k3.envs.world import World, riddle, world
from k3.records.message import Message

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


class Research(Reader):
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

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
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
