import json
import sys
from random import Random

import pytest

from k3.config import load_recipe
from k3.config.tasks import EnvConfig
from k3.envs import InfrastructureError, call, say
from k3.envs.harness import REMOVED, read_skills, size
from k3.envs.play import client_policy, demonstration, play, script
from k3.envs.proof import prove
from k3.envs.task import build
from k3.envs.trial import check_entry
from k3.errors import UserError
from k3.records.message import Message, Picture, Tool, ToolCall

TOOLS = '''
def convert(amount: float, json: bool = False) -> dict:
    """Euros to cents."""
    return {"cents": int(100 / (1 / amount))}

async def later() -> str:
    return "awaited"

def offline():
    raise ConnectionError

def pay(amount: int): ...
'''
SERVER = '''
import os
from mcp.server import MCPServer

server = MCPServer("abacus")

@server.tool()
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b

@server.tool()
def crash() -> int:
    os._exit(1)

server.run()
'''


@pytest.fixture
def functions(tmp_path, monkeypatch):
    (tmp_path / "own_tools.py").write_text(TOOLS)
    monkeypatch.syspath_prepend(tmp_path)


def together(*turns):
    return Message("assistant", tool_calls=tuple(c for turn in turns for c in turn.tool_calls))


def names(env):
    return [tool.name for tool in env.tools]


def test_a_problem_keeps_its_assembly_and_problems_differ(problems):
    harness = [{"system": "Be brief."}, {"memory": True}]
    seen = set()
    for problem in problems("ledger", 12, harness=harness):
        starts = {(m[0].role, *names(env)) for env, m in (problem.start() for _ in range(3))}
        assert len(starts) == 1
        seen |= starts
    assert seen == {("system", "bill", "pay"), ("user", "bill", "pay", "remember")}


def test_a_users_functions_are_tools_beside_the_environments(problems, functions):
    tools = [f"own_tools:{name}" for name in ("convert", "later", "offline")]
    (problem,) = problems("ledger", harness=[{"tools": tools}])
    env, _ = problem.start()
    assert env.tools[2].description == "Euros to cents."
    assert env.tools[2].parameters["required"] == ["amount"]
    turn = together(
        call("later"), call("bill", name="?"), call("convert", amount=2), call("convert", amount=0)
    )
    assert [(m.name, m.text[:24]) for m in env.step(turn).messages] == [
        ("later", "awaited"),
        ("bill", "error: no such person"),
        ("convert", '{"cents":200}'),
        ("convert", "error: ZeroDivisionError"),
    ]
    with pytest.raises(InfrastructureError):
        env.step(call("offline"))


@pytest.mark.parametrize(
    ("harness", "message"),
    [
        ({"tools": ["own_tools:absent"]}, "the tool own_tools:absent"),
        ({"tools": ["own_tools:pay"]}, "two tools are called pay"),
        ({"skills": "absent"}, "absent"),
        ({"mcp": [{"command": ["false"]}]}, "the MCP server false failed"),
        ({"mcp": [{"command": ["no-such-program"]}]}, "no-such-program"),
        ({"mcp": [{"command": ["true"], "variables": ["K3_UNSET"]}]}, "K3_UNSET is not set"),
    ],
)
def test_a_bad_part_is_refused_before_any_work(harness, message, functions):
    with pytest.raises(UserError, match=f"here: .*{message}"):
        check_entry(EnvConfig(name="ledger", harness=[harness]), "here")


def test_an_mcp_servers_tools_are_played_and_its_crash_is_no_reward(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "server.py").write_text(SERVER)
    server = {"command": [sys.executable, "server.py"], "folder": "tools"}
    tasks = {"agent": {"envs": [{"name": "ledger", "harness": [{"mcp": [server]}]}]}}
    (tmp_path / "mine.yaml").write_text(json.dumps({"extends": "smoke", "tasks": tasks}))
    env = build(load_recipe(tmp_path / "mine.yaml").tasks.agent.envs[0])
    env.start(env.generate(Random(0)))
    assert names(env) == ["bill", "pay", "add", "crash"]
    right, wrong = env.step(together(call("add", a=2, b=3), call("add", a="x"))).messages
    assert (right.text, wrong.text[:6]) == ("5", "error:")
    with pytest.raises(InfrastructureError):
        env.step(call("crash"))
    assert env.step(call("add", a=1, b=1)).messages[0].text == "2"


def test_a_skill_is_listed_first_and_read_on_demand(problems, tmp_path):
    (tmp_path / "bills").mkdir()
    page = "\ufeff---\r\ndescription: How to pay\r\n---\r\nPay once.\r\n"
    (tmp_path / "bills" / "SKILL.md").write_text(page)
    (tmp_path / "README.md").write_text("# No skill")
    env, (system, _) = problems("ledger", harness=[{"skills": str(tmp_path)}])[0].start()
    assert system.text.splitlines()[1:] == ["- bills: How to pay"]
    assert env.step(call("load_skill", name="bills")).messages[0].text == "Pay once."
    assert "no such" in env.step(call("load_skill", name="../README")).messages[0].text
    (tmp_path / "bills" / "SKILL.md").write_text("---\n: [\n---\nx")
    with pytest.raises(UserError, match=r"SKILL\.md: cannot be read"):
        read_skills(str(tmp_path))


def test_dropping_shortens_the_history_and_keeps_the_task_and_the_notes(problems):
    harness = [{"memory": True, "context": {"characters": 2000, "keep": 1}}]
    (problem,) = problems("search", level=3, harness=harness)
    turns = [call("remember", note="mind the news"), *build(problem.source).solve(problem.content)]
    steps = list(play(problem, script(turns), pause=True))
    cut = next(index for index, step in enumerate(steps) if step.fresh)
    system, task, *_, result = after = steps[cut].messages
    assert system.text.endswith("Your notes:\n1. mind the news")
    assert task.text == problem.content["question"]
    assert {m.text for m in after[:-1] if m.role == "tool"} == {REMOVED} != {result.text}
    assert size(after) < size([m for step in steps[:cut] for m in step.messages]) / 1.5
    assert steps[-1].reward == 1
    shown = demonstration(problem, Random(0))
    assert shown.messages[-1].tool_calls
    assert REMOVED not in [message.text for message in shown.messages]


def test_a_summary_is_asked_for_with_a_late_tool_and_replaces_the_past(problems):
    harness = [{"context": {"strategy": "summarize", "characters": 1000}}]
    (problem,) = problems("search", harness=harness)
    env, opening = problem.start()
    assert "no tool" in env.step(call("compact", summary="early")).messages[0].text
    while not (last := env.step(call("read", id=0)).messages[-1]).tools:
        pass
    assert [tool.name for tool in last.tools] == ["compact"]
    step = env.step(call("compact", summary="Page 0 is no use."))
    assert step.fresh
    assert list(step.messages[:-1]) == opening
    assert step.messages[-1].text.endswith("Page 0 is no use.")
    assert env.step(say(problem.content["answers"][0])).reward == 1


def test_the_policy_plays_a_sub_agent_in_a_context_of_its_own(problems):
    (problem,) = problems("ledger", harness=[{"sub_agents": {}}])
    look, pay, done = build(problem.source).solve(problem.content)
    turns = [call("delegate", task="Settle it."), look, pay, say("Settled."), done]
    offered = []

    def policy(history, tools):
        offered.append("delegate" in [tool.name for tool in tools])
        return turns.pop(0)

    steps = list(play(problem, policy, pause=True))
    away, back = (step.messages for step in steps if step.fresh)
    assert [m.text for m in away[1:]] == ["Settle it."]
    assert [(m.role, m.text) for m in back[1:]] == [("assistant", ""), ("tool", "Settled.")]
    assert offered == [True, False, False, False, True]
    assert steps[-1].reward == 1


@pytest.mark.parametrize("reports", [True, False])
def test_a_frozen_sub_agent_works_within_one_step(reports, problems, endpoint):
    def respond(request):
        if reports and request["messages"][-1]["role"] == "tool":
            return request["messages"][-1]["content"]
        return {"tool_calls": [{"id": "1", "function": {"name": "read", "arguments": '{"id": 3}'}}]}

    agents = {"model": {"model": "m", "url": endpoint(respond)}, "turns": 3}
    env, _ = problems("search", harness=[{"sub_agents": agents}])[0].start()
    step = env.step(call("delegate", task="Read 3."))
    expected = env.inner.read(3) if reports else "error: the sub-agent ran out of turns"
    assert not step.fresh
    assert [(m.name, m.text) for m in step.messages] == [("delegate", expected)]


def test_the_harnesss_own_tools_cannot_prolong_an_episode_for_ever(problems, outcome):
    (problem,) = problems("ledger", harness=[{"memory": True, "turns": 5}])
    right = build(problem.source).solve(problem.content)
    note = call("remember", note="x")
    assert outcome(problem, [note] * 2 + right).reward == 1
    assert outcome(problem, [note] * 3 + right).reward == 0


def test_a_verifier_stays_sound_inside_a_harness():
    harness = [{"memory": True, "sub_agents": {}, "context": {"characters": 1500}}]
    verdicts = prove([EnvConfig(name="assistant", level=3, harness=harness)], problems=1)
    assert [verdict.ok for verdict in verdicts] == [True] * 8


def test_an_endpoint_is_sent_late_tools_as_tools_and_a_tools_picture_as_the_users():
    picture, late = Picture(None), Tool("late", "", {})
    history = [
        Message("assistant", tool_calls=(ToolCall("a", {}), ToolCall("b", {}))),
        Message("tool", (picture, "saved")),
        Message("tool", "plain"),
        Message("system", "Now this.", tools=(late,)),
    ]
    messages, tools = client_policy(lambda messages, tools: (messages, tools))(history, [])
    assert tools == [late]
    assert [(m.role, m.content) for m in messages[1:]] == [
        ("tool", "saved"),
        ("tool", "plain"),
        ("user", (picture,)),
        ("user", "Now this."),
    ]
