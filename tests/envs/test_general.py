import io
import json
import re
from random import Random

import numpy as np
import pytest
from PIL import Image

from k3.envs import call, say
from k3.envs.answers import answers_with, read_questions
from k3.envs.knowledge import COUNTRIES, ELEMENTS, STATES
from k3.envs.play import demonstration
from k3.envs.world import RELATIONS, Article, Library
from k3.errors import UserError
from k3.records.message import Picture


@pytest.mark.parametrize(
    ("reply", "accepted", "right"),
    [
        ("It is far.\n**Answer:** The Nile.", "nile", True),
        ("Final answer:\n1,200", "1200", True),
        ("(b)", "B", True),
        ("Answer: -5", "5", False),
        ("Answer: 3.5", "35", False),
        ("Answer: C", "C++", False),
        ("Answer: not the Nile", "Nile", False),
        ("Nile or Congo", "Nile", False),
        ("Answer:", ".", False),
    ],
)
def test_a_short_answer_is_matched_whole(reply, accepted, right):
    assert answers_with(reply, [accepted]) is right


def test_the_tables_of_facts_are_in_step():
    anchors = {1: "H", 26: "Fe", 47: "Ag", 57: "La", 79: "Au", 92: "U", 118: "Og"}
    assert {number: ELEMENTS[number - 1][0] for number in anchors} == anchors
    assert [STATES[n - 1][0] for n in (1, 13, 31, 50)] == [
        "Delaware",
        "Rhode Island",
        "California",
        "Hawaii",
    ]
    for table in (ELEMENTS, STATES, COUNTRIES):
        assert all(len(set(column)) == len(table) for column in zip(*table, strict=True))


@pytest.mark.parametrize(
    ("name", "text", "answers"),
    [
        ("a.jsonl", '{"question": "q", "answer": ["Rome", "Roma"]}', ["Rome", "Roma"]),
        ("a.jsonl", '{"question": "q", "answers": ["Rome"]}', ["Rome"]),
        ("a.jsonl", '{"question": "q", "answer": 0}', ["0"]),
        ("a.jsonl", '{"question": "q", "answer": "[0, 1]"}', ["[0, 1]"]),
        ("a.jsonl", '{"question": "q", "choices": ["1", "0"], "answer": 0}', ["A", "A. 1"]),
        ("a.jsonl", '{"question": "q", "options": ["x", "y"], "answer": "y"}', ["B", "B. y"]),
        ("a.csv", "\ufeffQuestion;A;B;Answer\r\n\r\nq;x;y;b\r\n", ["B", "B. y"]),
    ],
)
def test_questions_are_read_as_people_write_them(name, text, answers, tmp_path):
    (tmp_path / name).write_text(text)
    assert [row["answers"] for row in read_questions(str(tmp_path / name))] == [answers]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": ["1", "0"], "answer": "0"}, "give its letter"),
        ({"choices": ["x", "y"], "answer": "C"}, "give its letter"),
        ({"answer": "x" * 300}, "cannot be compared"),
        ({"answer": "x", "k3_version": 2}, "this k3 reads 1"),
        ({"answer": "x", "documents": [3]}, "documents"),
        ({"tests": "assert f()"}, "coding"),
    ],
)
def test_a_question_that_cannot_be_checked_is_refused_with_its_line(row, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "q"} | row))
    with pytest.raises(UserError, match=rf"a\.jsonl:1.*{message}"):
        read_questions(str(tmp_path / "a.jsonl"))


def test_a_problem_with_no_worked_solution_is_scored_but_not_demonstrated(
    problems, outcome, tmp_path
):
    rows = (json.dumps({"question": f"Say {n}", "answer": n}) for n in range(9))
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    (problem,) = problems("knowledge", file=str(tmp_path / "a.jsonl"))
    assert demonstration(problem, Random(0)) is None
    assert outcome(problem, [say(problem.content["question"][-1])]).reward == 1


def test_a_row_whose_solution_fails_is_reported_once_and_not_taught(
    problems, tmp_path, monkeypatch, caplog
):
    (tmp_path / "a.jsonl").write_text('{"question": "Say 1", "answer": 1, "solution": "It is 1."}')
    (problem,) = problems("knowledge", file=str(tmp_path / "a.jsonl"), split=None)
    assert demonstration(problem, Random(0))
    monkeypatch.setattr("k3.envs.answers.answers_with", lambda *_: False)
    assert [demonstration(problem, Random(seed)) for seed in range(3)] == [None] * 3
    (warning,) = caplog.messages
    assert "a.jsonl" in warning and "say 1" in warning


@pytest.mark.parametrize("level", [1, 2, 3])
def test_replaying_the_log_finds_the_needle(level, problems, outcome):
    for problem in problems("needle", 8, level=level):
        text = problem.start()[1][0].text
        inside = dict(re.findall(r"Crate (\d+) is inside crate (\d+)", text))
        bays = dict(re.findall(r"Crate (\d+) went to bay (\d+)", text))
        crate = re.search(r"is crate (\d+) now", text)[1]
        while crate in inside:
            crate = inside[crate]
        assert outcome(problem, [say(f"Answer: {bays[crate]}")]).reward == 1
        assert text.count("\nCrate ") == (64, 512, 4096)[level - 1]


@pytest.mark.parametrize("query", ['"', "NEAR(", "a AND", "title:*", "\0", "\ud800", "x " * 9999])
def test_a_query_is_only_words(query):
    assert Library([Article("Cats", "They purr.")]).search(f"{query} cat", 5) == [0]


def _research(env, phrase):
    """Resolves a nested phrase from the inside out, with nothing but the tools."""
    for relation in RELATIONS.values():
        if inner := re.fullmatch(relation.phrase.format("(.*)"), phrase):
            subject, pages = _research(env, inner[1]), []
            for page in (1, 2, 3, 4):
                hits = env.step(call("search", query=subject, page=page)).messages[0].text
                for number in re.findall(r"^\[(\d+)\]", hits, re.M):
                    pages.append(env.read(int(number)))
            forms = [
                f.format(subject, r"([\w ]+)") for f in (*relation.sentences, relation.news) if f
            ]
            dated = sorted(pages, key=lambda page: page if page.startswith("News of") else "")
            found = [v for page in dated for form in forms for v in re.findall(form, page)]
            return [value for value in found if not value.startswith("the year")][-1]
    return phrase


@pytest.mark.parametrize("level", [1, 3])
def test_a_searcher_who_sees_only_the_tools_results_earns_full_marks(level, problems):
    for problem in problems("search", 12, level=level):
        env, (_, question) = problem.start()
        assert problem.content["answers"][0] not in question.text
        answer = _research(env, question.text.removeprefix("Name ").rstrip("."))
        assert env.step(say(f"Answer: {answer}")).reward == 1


@pytest.mark.parametrize("level", [1, 2, 4])
def test_a_program_that_sees_only_the_pixels_prints_the_answer(level, problems):
    for problem in problems("pictures", 2, level=level):
        result = demonstration(problem, Random(0)).messages[2]
        assert result.text == problem.content["answers"][0]


def test_the_python_tool_shows_what_it_saves_and_survives_what_it_cannot_show(problems):
    env, (prompt,) = problems("pictures")[0].start()
    crop = "from PIL import Image\nImage.open('picture.png').crop((8, 0, 40, 16)).save('c.png')"
    picture, _ = env.step(call("python", code=crop)).messages[0].content
    assert isinstance(picture, Picture)
    assert np.array_equal(picture.frames, prompt.content[0].frames[:, :16, 8:40])
    Image.new("1", (4000, 4000)).save(large := io.BytesIO(), "PNG")
    bad = f"open('a.png', 'wb').write({large.getvalue()}); open('b.png', 'w').write('x'); 1/0"
    result = env.step(call("python", code=bad)).messages[0].content
    assert re.search(r"a.png is not shown.*b.png is not shown.*ZeroDivisionError", result, re.S)
