"""A user's problems, as each environment reads them."""

import json

import pytest

from k3.cli.main import main
from k3.config.tasks import EnvConfig
from k3.envs import say
from k3.envs.coding.calls import fenced
from k3.envs.task import build, every_problem
from k3.errors import UserError

PROGRAM = "def f():\n    return 7\n"


@pytest.fixture
def entry(tmp_path):
    def make(name, *rows, **keys):
        (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return EnvConfig(name=name, file=str(file), **keys)

    return make


def shown(problem):
    env, messages = problem.start()
    env.close()
    return messages


@pytest.mark.parametrize(
    ("name", "columns", "reply"),
    [
        ("mathematics", {"Frage": "prompt", "Zahl": "answer"}, "\\boxed{7}"),
        ("knowledge", {"Frage": "prompt", "Zahl": "answer"}, "Answer: 7"),
        ("search", {"Frage": "prompt", "Zahl": "answer", "Seiten": "documents"}, "Answer: 7"),
        ("functions", {"Frage": "prompt", "Probe": "tests"}, fenced(PROGRAM)),
        ("writing", {"Frage": "prompt", "Zahl": "completion"}, "Seven days make a week."),
    ],
)
def test_columns_take_their_roles_and_the_rest_are_named(
    name, columns, reply, entry, outcome, caplog
):
    row = {"Frage": "Days in a week?", "Zahl": 7, "Seiten": ["Seven."], "Probe": "assert f() == 7"}
    (problem,) = every_problem(entry(name, row, columns=columns))
    assert "Days in a week?" in shown(problem)[-1].text
    assert outcome(problem, [say(reply)]).best == 1
    assert {key for key in row if f"`{key}`" in caplog.text} == row.keys() - columns.keys()


@pytest.mark.parametrize("name", ["mathematics", "knowledge", "search"])
def test_a_question_keeps_its_system_prompt_and_shows_its_choices_once(name, entry):
    turns = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": "A fruit?"}]
    row = {"prompt": turns, "choices": ["Oak", "Pear"], "answer": 1, "documents": ["Pears."]}
    (problem,) = every_problem(entry(name, row))
    system, user = shown(problem)
    assert system.text.startswith("Be exact.")
    assert user.text.count("B. Pear") == 1
    assert problem.content["answers"][0] == "B"


@pytest.mark.parametrize(("name", "gold"), [("knowledge", "two\nlines"), ("mathematics", "{1")])
def test_an_answer_that_no_reply_can_give_is_set_aside_and_counted(
    name, gold, entry, problems, caplog
):
    source = entry(name, {"question": "Fine?", "answer": "1"}, {"question": "Odd?", "answer": gold})
    assert [problem.content["question"] for problem in every_problem(source)] == ["Fine?"]
    assert "'odd?' is set aside" in caplog.text and "1 of 2 problems" in caplog.text
    assert len(problems(name, 2, None, file=source.file)) == 1


def test_a_file_with_no_problem_left_is_refused(entry, problems):
    source = entry("knowledge", {"question": "Odd?", "answer": "two\nlines"})
    for read in (every_problem, lambda own: problems(own.name, split=None, file=own.file)):
        with pytest.raises(UserError, match="none of 1 problems passes with its own solution"):
            read(source)


def test_a_reply_that_is_marked_as_bad_is_no_demonstration_of_writing(entry):
    rows = [{"prompt": f"Write {ok}", "completion": "Text", "label": ok} for ok in (True, False)]
    env = build(entry("writing", *rows))
    assert [len(env.demonstrate(problem, "long")) for problem in env.listed()] == [1, 0]


def test_a_recipes_own_domains_are_checked(tmp_path, entry, capsys):
    file = entry("prompts", *({"prompt": f"Say {n}"} for n in range(9))).file
    (tmp_path / "own_rewards.py").write_text("one = lambda completions: [1] * len(completions)")
    tasks = {
        "sums": {"envs": [{"name": "arithmetic"}]},
        "talk": {"prompts": file, "rewards": ["own_rewards:one"]},
    }
    (recipe := tmp_path / "r.yaml").write_text(json.dumps({"base": "a/b", "tasks": tasks}))
    main(["env", "check", "--recipe", str(recipe), "--json"])
    assert {row["env"] for row in json.loads(capsys.readouterr().out)} == {
        "arithmetic",
        "tasks.talk",
    }


@pytest.mark.parametrize(
    ("name", "case", "asked", "answers"),
    [
        ("mathematics", "body-question", "Ada has 6 bags", ["42"]),
        ("mathematics", "gold-boxes", "Find both roots", ["-2, 1", "4", "6"]),
        ("mathematics", "verl-row", "What is 6 times 7?", ["42"]),
        ("mathematics", "grpo-row", "What is 6 times 7?", ["42"]),
        ("mathematics", "answer-list", "What is 6 times 7?", ["42"]),
        ("knowledge", "choices-preview", "Which is a fruit?\nA. Oak", ["C"]),
        ("knowledge", "answers", "Capital of Norway?", ["Christiania"]),
    ],
)
def test_reported_questions_are_asked_and_scored(name, case, asked, answers, shared, outcome):
    source = EnvConfig(name=name, file=str(shared / f"cases/{case}.jsonl"))
    problems, env = every_problem(source), build(source)
    assert shown(problems[0])[-1].text.startswith(asked)
    for problem, right in zip(problems, answers, strict=True):
        assert [outcome(problem, [say(env.written(a))]).reward for a in (right, "1")] == [1, 0]


@pytest.mark.parametrize("case", ["code-fences", "code-not-plain-data", "mbpp-plus"])
def test_reported_programs_pass(case, shared, outcome):
    file = shared / f"cases/{case}.jsonl"
    rows = map(json.loads, file.read_text().splitlines())
    problems = every_problem(EnvConfig(name="functions", file=str(file)))
    for problem, row in zip(problems, rows, strict=True):
        reply = row.get("reply") or row.get("code") or row["canonical_solution"]
        assert outcome(problem, [say(reply)]).reward == 1


def test_a_decimal_comma_is_warned_of(shared, caplog):
    build(EnvConfig(name="mathematics", file=str(shared / "cases/decimal-comma.csv")))
    assert "ambiguous" in caplog.text and "2,5" in caplog.text
