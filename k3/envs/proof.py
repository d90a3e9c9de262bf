"""Proves a verifier: the reference earns full marks, and no reward hack earns anything."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from statistics import fmean
from typing import Any

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EnvConfig
from k3.envs.env import Step, say
from k3.envs.play import Policy, WorkScorer, final_reward, play, script
from k3.envs.task import Problem, build, draw
from k3.envs.trial import check_entry as check_entry
from k3.records.message import Message, Tool, ToolCall

CHANCE = 0.15
"""The most that the empty and the random policy may score on average."""
GUESSES = 8
"""Random episodes for each problem, so that one lucky guess does not fail a verifier."""
JUDGE_ALLOWANCE = 0.5
"""The part of the judge's share that a reference may miss: it is right, not brilliant."""
SOLVERS = ("reference", "paused reference")


@dataclass(frozen=True)
class Proof:
    env: str
    policy: str
    score: float | None
    """The worst over the levels; null if the policy could not be played."""
    ok: bool
    note: str = ""


@dataclass(frozen=True)
class _Result:
    score: float
    ok: bool
    note: str


def prove(
    sources: Sequence[EnvConfig],
    sandbox: SandboxConfig | None = None,
    judge: WorkScorer | None = None,
    problems: int | None = None,
) -> list[Proof]:
    """`sources` are the levels of one environment.

    With no judge, whatever reaches it counts as getting its full marks. A reward hack then passes
    only if the verifier alone stops it.
    """
    results: dict[str, list[_Result]] = defaultdict(list)
    for source in sources:
        for policy, result in _level(source, sandbox, judge, problems):
            results[policy].append(result)
    name, verdicts = sources[0].name, []
    if "reference" not in results:
        note = "no problem has a solution; give the environment `solve` or `demonstrate`"
        verdicts.append(Proof(name, "reference", None, False, note))
    for policy, found in results.items():
        sign = 1 if policy in SOLVERS else -1
        worst = min(found, key=lambda result: (result.ok, sign * result.score))
        verdicts.append(Proof(name, policy, worst.score, worst.ok, worst.note))
    return verdicts


def _level(
    source: EnvConfig, sandbox: SandboxConfig | None, judge: WorkScorer | None, count: int | None
) -> Iterator[tuple[str, _Result]]:
    env, rng = build(source, sandbox), Random(source.level)
    problems = list(islice(draw(source, None, rng, sandbox=sandbox), count or env.proof_problems))

    def score(problem: Problem, policy: Policy, pause: bool = False) -> tuple[float, Step]:
        *_, end = play(problem, policy, sandbox, pause=pause)
        return final_reward(end, judge) if judge else end.best, end

    def result(value: float, ok: bool, ends: Sequence[Step], where: str) -> _Result:
        notes = [] if ok else [f"level {source.level}{where}"]
        if not judge and any(end.judged for end in ends):
            notes.append("no judge is given, so its share counts as earned")
        return _Result(value, ok, "; ".join(notes))

    for number, problem in enumerate(problems):
        where = f", on {str(problem.content)[:120]}"
        solution = problem.guard(env.solve, problem.content)
        for policy in SOLVERS[: 2 - bool(number)] if solution else ():
            value, end = score(problem, script(solution), pause=policy != "reference")
            slack = JUDGE_ALLOWANCE * end.judged.share if end.judged and judge else 0
            yield policy, result(value, value >= env.full_marks - slack, [end], where)
    # A random policy would call the user's own tools, which may act on the world.
    bare = [Problem(source.model_copy(update={"harness": ()}), p.content) for p in problems]
    for policy, episodes in (
        ("empty", [(problem, script([])) for problem in problems]),
        ("random", [(problem, guesser(rng)) for problem in bare * GUESSES]),
    ):
        values, ends = zip(*(score(*episode) for episode in episodes), strict=True)
        yield policy, result(fmean(values), fmean(values) <= CHANCE, ends, "")
    for problem in problems:
        where = f", on {str(problem.content)[:120]}"
        for policy, turns in problem.guard(env.reward_hacks, problem.content).items():
            value, end = score(problem, script(turns))
            yield policy, result(value, value == 0, [end], where)


def guesser(rng: Random) -> Policy:
    """Calls a few tools with arguments of the right types, and then guesses."""
    calls = rng.randint(0, 3)

    def guess(history: Sequence[Message], tools: Sequence[Tool]) -> Message:
        nonlocal calls
        words = re.findall(r"\w+", history[-1].text[-2000:]) or ["a"]
        if not tools or not calls:
            value = _value({"type": "string"}, {}, words, rng)
            return say(rng.choice(("{}", "Answer: {}", "\\boxed{{{}}}")).format(value))
        calls, tool = calls - 1, rng.choice(tools)
        arguments = _value(tool.parameters | {"type": "object"}, tool.parameters, words, rng)
        return Message("assistant", tool_calls=(ToolCall(tool.name, arguments),))

    return guess


def _value(schema: dict[str, Any], root: dict[str, Any], words: list[str], rng: Random) -> Any:
    match schema:
        case {"$ref": str(name)}:
            return _value(root.get("$defs", {}).get(name.split("/")[-1], {}), root, words, rng)
        case {"enum": [_, *_] as choices}:
            return rng.choice(choices)
        case {"type": "object"}:
            known = schema.get("properties", {})
            required = schema.get("required", ())
            return {key: _value(known.get(key, {}), root, words, rng) for key in required}
        case {"type": "array"}:
            items = schema.get("items", {})
            return [_value(items, root, words, rng) for _ in range(rng.randint(0, 1))]
        case {"type": "integer" | "number"}:
            return rng.randrange(100)
        case {"type": "boolean"}:
            return rng.random() < 0.5
    return rng.choice((rng.choice(words), str(rng.randrange(100))))
