import json

import pytest

from k3.config.tasks import EnvConfig
from k3.envs import call, say
from k3.envs.function_calls.match import calls_match
from k3.envs.task import build, every_problem
from k3.envs.text import words
from k3.errors import UserError
from k3.records.message import Tool, ToolCall

PARAMETERS = {"type": "dict", "properties": {"depth": {"type": "float"}}, "required": ["depth"]}
QUESTION = {
    "id": "simple_0",
    "question": [[{"role": "user", "content": "Dig 2 m deep."}]],
    "function": [{"name": "garden.dig", "description": "Digs.", "parameters": PARAMETERS}],
}
ANSWER = {"id": "simple_0", "ground_truth": [{"garden.dig": {"depth": [2.0]}}]}
FLOATS = {"type": "array", "items": {"type": "number"}}


def files(folder, question=QUESTION, answer=ANSWER):
    (folder / "possible_answer").mkdir()
    (folder / "possible_answer/calls.json").write_text(json.dumps(answer))
    (folder / "calls.json").write_text(json.dumps(question))
    return EnvConfig(name="function_calls", file=str(folder / "calls.json"))


def bfcl(shared, category):
    file = shared / f"data/bfcl/BFCL_v4_{category}.json"
    return every_problem(EnvConfig(name="function_calls", file=str(file)))


@pytest.mark.parametrize(
    ("schema", "accepted", "right", "wrong"),
    [
        ({"type": "string"}, ["New York, NY"], ["new york ny", "NewYork-NY"], ["New York", 1]),
        ({"type": "integer"}, [1], [1], [1.0, True, "1", 2]),
        ({"type": "number"}, [2.0], [2, 2.0], ["2", 2.1, 10**400]),
        ({"type": "boolean"}, [True, ""], [True], [1, "true", False, None]),
        (FLOATS, [[1.0, 2.5]], [[1.0, 2.5]], [[1, 2.5], [2.5, 1.0], [1.0]]),
        (FLOATS, ["prices['a']"], ["prices['a']"], ["Prices['a']", [1.0]]),
        ({"type": "object"}, [{"a": ["X"], "b": [""]}], [{"a": "x"}], [{}, {"a": "x", "c": 1}]),
        ({"type": "array", "items": {"type": "object"}}, [[{"a": [1]}]], [[{"a": 1}]], [[], [1]]),
    ],
)  # fmt: skip
def test_values_are_compared_as_bfcl_compares_them(schema, accepted, right, wrong):
    expected = [(Tool("f", "", {"properties": {"x": schema}}), {"x": accepted})]
    verdicts = [calls_match([ToolCall("f", {"x": value})], expected) for value in right + wrong]
    assert verdicts == [True] * len(right) + [False] * len(wrong)
    assert calls_match([ToolCall("f", {})], expected) == ("" in accepted)
    assert not calls_match([ToolCall("g", {"x": right[0]})], expected)
    assert not calls_match([ToolCall("f", "{x")], expected)


@pytest.mark.parametrize("level", [1, 2, 3])
def test_demonstrations_pass_and_no_reward_hack_scores(problems, outcome, level):
    drawn = problems("function_calls", 200, level=level)
    env = build(drawn[0].source)
    for problem in drawn:
        assert outcome(problem, env.solve(problem.content)).reward == 1
        for name, turns in {**env.reward_hacks(problem.content), "empty": []}.items():
            assert outcome(problem, turns).reward == 0, (name, problem.content)
    values = [value for problem in drawn for value in problem.content["solution"].values()]
    assert set(map(type, values)) == {str, int, float, bool, list}


def test_held_out_problems_have_new_functions(problems):
    subjects = []
    for split in ("train", "dev", "test"):
        tools = [one.content["tools"][0] for one in problems("function_calls", 150, split)]
        purposes = (tool["description"].split(" given ")[0].split(" based ")[0] for tool in tools)
        subjects.append({tuple(words(purpose)[1:]) for purpose in purposes})
    assert min(map(len, subjects)) > 10
    assert sum(map(len, subjects)) == len(set().union(*subjects))


def test_nothing_that_is_trained_on_comes_from_bfcl(shared, problems):
    def material(drawn):
        tools = [tool for one in drawn for tool in one.content["tools"]]
        texts = [one.content["messages"][-1]["content"] for one in drawn]
        said = list(map(words, texts + [tool["description"] for tool in tools]))
        runs = {" ".join(text[i : i + 9]) for text in said for i in range(len(text) - 8)}
        return runs | {tool["name"] for tool in tools}

    theirs = [
        p for name in ("simple_python", "multiple", "irrelevance") for p in bfcl(shared, name)
    ]
    assert len(theirs) == 840
    assert material(problems("function_calls", 2000, level=2)) & material(theirs) == set()


def test_bfcls_own_answers_pass_and_silence_passes_only_where_no_tool_fits(shared, outcome):
    for category, silence in (("simple_python", 0), ("multiple", 0), ("irrelevance", 1)):
        drawn = bfcl(shared, category)
        env = build(drawn[0].source)
        failing = [p.content["id"] for p in drawn if not outcome(p, env.solve(p.content)).reward]
        assert failing == []
        assert {outcome(problem, [say("No.")]).reward for problem in drawn} == {silence}


def test_a_file_declares_json_schema_and_is_never_trained_on(tmp_path, problems, outcome):
    source = files(tmp_path)
    (problem,) = every_problem(source)
    env, _ = problem.start()
    assert env.tools[0].parameters == {
        "type": "object",
        "properties": {"depth": {"type": "number"}},
        "required": ["depth"],
    }
    assert [outcome(problem, [call("garden.dig", depth=d)]).reward for d in (2, 3)] == [1, 0]
    with pytest.raises(UserError, match="BFCL's file, which is for measuring only"):
        problems("function_calls", file=source.file)


@pytest.mark.parametrize(
    ("question", "answer", "message"),
    [
        ({"question": QUESTION["question"] * 2}, {}, "calls.json:1: .*2 turns"),
        ({"function": [{"name": "f", "parameters": {"type": "HashMap"}}]}, {}, "'HashMap' is not"),
        ({}, {"id": "other"}, "no record has the id 'simple_0'"),
        ({}, {"ground_truth": [{"dig": {}}]}, "no function 'dig'"),
        ({}, {"ground_truth": [{"garden.dig": {"depth": 2}}]}, "needs a list of values"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, question, answer, message):
    with pytest.raises(UserError, match=message):
        build(files(tmp_path, QUESTION | question, ANSWER | answer))
