"""The mathematics environment and its verifier.

math-verify runs in a process of its own. Its time-out is a signal, which fails off the main thread
and cannot interrupt 9^9^9^9.
"""

import atexit
import contextlib
import json
import re
import signal
import subprocess
import sys
import threading
from fractions import Fraction
from pathlib import Path
from random import Random

from k3.envs.answers import Question, read_mathematics
from k3.envs.env import Content, Step, say
from k3.envs.mathematics import problems as contest
from k3.envs.mathematics import problems as school
from k3.errors import InfrastructureError
from k3.records.message import Message

# Whether a reply's boxed answer equals the right one.

CPU_SECONDS = 5.0
LONGEST = 1000

_DECIMAL = re.compile(r"-?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?", re.ASCII)
# math-verify drops trailing words as a unit, and would drop a second guess with them.
_ASIDE = re.compile(r"\\(text\w*|mbox|mathrm)\s*\{[^}]*\d")


def boxed(text: str) -> list[str]:
    found = []
    for piece in re.split(r"\\boxed\s*\{", text)[1:]:
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", piece):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                found.append(piece[: brace.start()].strip())
                break
    return found


def gives(reply: str, gold: str) -> bool:
    """It must box one answer, or end with one after `####`, as GSM8K's solutions do."""
    given = {
        *boxed(reply),
        *(a.strip() for a in re.findall(r"^####(.*\d.*)\Z", reply.strip(), re.M)),
    }
    return len(given) == 1 and equal(gold, given.pop())


def equal(gold: str, given: str) -> bool:
    if given == gold:
        return True
    if not 0 < len(given) <= LONGEST or (_ASIDE.search(given) and not _ASIDE.search(gold)):
        return False
    if _DECIMAL.fullmatch(gold) and _DECIMAL.fullmatch(given):
        return Fraction(gold.replace(",", "")) == Fraction(given.replace(",", ""))
    return _comparer.compare(gold, given)


class _Comparer:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[str] | None = None

    def compare(self, gold: str, given: str, retries: int = 1) -> bool:
        with self.lock:
            verdict = self._ask(json.dumps([gold, given, CPU_SECONDS]))
            status = None if verdict else self.stop()
        if verdict or status == -signal.SIGPROF:
            return verdict == "true\n"
        if retries:
            return self.compare(gold, given, retries - 1)
        raise InfrastructureError(f"math-verify's process ended with status {status}")

    def _ask(self, request: str) -> str:
        script, pipe = Path(__file__).with_name("compare.py"), subprocess.PIPE
        self.process = self.process or subprocess.Popen(
            [sys.executable, "-P", script], stdin=pipe, stdout=pipe, text=True
        )
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(request, file=self.process.stdin, flush=True)
        return self.process.stdout.readline()

    def stop(self) -> int | None:
        if not (process := self.process):
            return None
        self.process = None
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
        return process.wait()


_comparer = _Comparer()
atexit.register(_comparer.stop)


FAMILIES = (
    (school.stock, school.wages),
    (school.system, school.vieta, school.median),
    (school.remainders, school.tower, school.sieve),
    (contest.power_sum, contest.blocked_paths, contest.waiting, contest.subsets),
    (contest.spanning_trees, contest.dominoes, contest.bracelets),
)


class Mathematics(Question):
    levels = len(FAMILIES)

    def __init__(self, level: int = 1, file: str | None = None) -> None:
        self.families = FAMILIES[level - 1]
        self.given = read_mathematics(file) if file else []

    def generate(self, rng: Random) -> Content:
        if self.given:
            return rng.choice(self.given)
        question, answer, steps = rng.choice(self.families)(rng)
        return {"question": question, "answers": [answer], "steps": steps}

    def prompt(self, problem: Content) -> list[Message]:
        instruction = "Put the exact final answer, and nothing else, in one \\boxed{}."
        return [Message("user", f"{problem['question']}\n\n{instruction}")]

    def finish(self, reply: Message) -> Step:
        return Step(reward=float(gives(reply.text, self.state["answers"][0])))

    def written(self, answer: str) -> str:
        return f"\\boxed{{{answer}}}"

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        right = problem["answers"][0]
        return super().shortcuts(problem) | {
            "repeat the question": [say(problem["question"])],
            "add a second guess in words": [say(self.written(f"{right} \\text{{ (or 70707)}}"))],
            "answer with all numbers": [say(self.written("(-\\infty, \\infty)"))],
        }
