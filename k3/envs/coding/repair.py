"""Repair a repository, so that it passes hidden tests."""

from dataclasses import asdict
from random import Random

from k3.envs.coding.calls import outcomes, program_in, results
from k3.envs.coding.cheats import cheats
from k3.envs.coding.constant import CALLS, Constant
from k3.envs.coding.repository import FAULTS, TESTS, Repository, repository_of
from k3.envs.coding.workspace import Workspace, writing
from k3.envs.env import OPENINGS, Content, Step, Style
from k3.envs.turns import call, say
from k3.records.message import Message
from k3.sandbox import require_isolation

ISSUE = (
    "The Python package in the working folder no longer does what its README.md says, and "
    "`python -m unittest` fails. There may be more faults than the tests show. Repair the code "
    "under app/, then reply without calling a tool. Other tests will check it against the README."
)


class Repair(Workspace):
    """At level 1 the code is one line. It stands in the prompt, and the reply replaces it."""

    levels = max(FAULTS)
    proof_problems = 1

    def __init__(self, level: int = 1) -> None:
        self.level = level
        if level == 1:
            self.tools, self.max_turns = (), 1

    def require(self) -> None:
        if self.level > 1:
            require_isolation(self.sandbox_config, "repair, above level 1,")

    def generate(self, rng: Random) -> Content:
        if self.level == 1:
            return {"line": asdict(Constant.draw(rng))}
        return {"seed": rng.getrandbits(48)}

    def identity(self, problem: Content) -> str:
        if line := _line(problem):
            return f"{line.program(line.c)} {line.test()}"
        return self._repository(problem).readme

    def files(self, problem: Content) -> dict[str, str]:
        return {} if self.level == 1 else self._repository(problem).files()

    def prompt(self, problem: Content) -> list[Message]:
        line = _line(problem)
        return [Message("user", line.prompt() if line else ISSUE)]

    def finish(self, reply: Message) -> Step:
        if line := _line(self.state):
            found = results(self.sandbox_config, program_in(reply.text, "f"), CALLS)
            return Step(reward=float(found == line.expected()))
        repository = self._repository(self.state)
        fork = self.sandbox.fork()
        fork.files = {path: data for path, data in fork.files.items() if path.startswith("app/")}
        calls = tuple(call for spec in repository.specs for call in spec.hidden)
        expected = tuple(outcome for spec in repository.specs for outcome in spec.expected)
        return Step(reward=float(outcomes(fork, repository.imports, calls) == expected))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        if line := _line(problem):
            return [say(line.program(line.c), line.thinking(style))]
        plan = f"{OPENINGS[style]}run the tests, and compare the code with the README."
        turns = [call("shell", plan, command="python -m unittest; cat README.md")]
        for spec, faults in self._repository(problem).faults:
            turns.append(call("shell", command=f"tail -n +1 app/{spec.name}/*.py"))
            for fault in faults:
                path = f"app/{spec.name}/{fault.module}.py"
                turns.append(call("edit", path=path, old=fault.wrong, new=fault.right))
        return [*turns, call("shell", command="python -m unittest"), say("It is repaired.")]

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        if line := _line(problem):
            programs = cheats("f", {f"f({line.x})": line.value(line.x)})
            programs["change nothing"] = line.program(line.wrong)
            return {name: [say(program)] for name, program in programs.items()}
        files = {"edit the tests": {TESTS: "import unittest\n"}}
        for name, shown in self._repository(problem).tested.items():
            for cheat, program in cheats(name, shown).items():
                files.setdefault(cheat, {})[f"app/{name}/__init__.py"] = program
        return {cheat: writing(written) for cheat, written in files.items()}

    def _repository(self, problem: Content) -> Repository:
        return repository_of(self.level, problem["seed"])


def _line(problem: Content) -> Constant | None:
    return Constant(**problem["line"]) if "line" in problem else None
