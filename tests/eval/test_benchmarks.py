import json
import math
import socket
from pathlib import Path

import pytest

from k3.cli.main import main
from k3.config import load_recipe
from k3.config.evaluate import BenchmarkConfig
from k3.config.tasks import EnvConfig
from k3.envs.task import build
from k3.eval.benchmarks.suite import every_problem
from k3.eval.text import likelihoods

lm_eval = pytest.importorskip("lm_eval")
DEFINITIONS = Path(lm_eval.__file__).parent / "tasks"


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(monkeypatch):
    resolve, asked = socket.getaddrinfo, []

    def local(host, *arguments, **options):
        if host != "127.0.0.1":
            asked.append(host)
            raise OSError("no network")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", local)
    yield
    assert not asked


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def own_task(tmp_path):
    """A benchmark of a definition of our own, over the given rows."""

    def define(rows, name="own", **definition):
        (folder := tmp_path / "tasks").mkdir(exist_ok=True)
        document = {"task": name, "dataset_path": "json", "test_split": "test"} | definition
        (folder / f"{name}.yaml").write_text(json.dumps(document))
        files = {"test": jsonl(tmp_path / f"{name}.jsonl", rows)}
        return {"task": name, "folder": str(folder), "files": files}

    return define


@pytest.fixture
def scored(recipe, tosser, evaluated):
    def run(*model, **benchmarks):
        path = recipe({"benchmarks": benchmarks})
        found, _ = evaluated(*(model or [tosser]), "--recipe", path, "--only=benchmarks")
        return {key.removeprefix("benchmark/"): finding for (_, key), finding in found.items()}

    return run


def test_each_kind_of_task_scores_what_the_model_knows(own_task, scored, loaded):
    def choice(name, question, choices, golds):
        rows = [{"q": question, "c": choices, "a": gold} for gold in golds]
        keys = {"doc_to_text": "q", "doc_to_choice": "c", "doc_to_target": "a"}
        return own_task(rows, name, output_type="multiple_choice", **keys)

    def writing(name, question, targets, until, **metric):
        metrics = [{"metric": "exact_match", "aggregation": "mean", **metric}]
        keys = {"doc_to_text": "q", "doc_to_target": "a", "metric_list": metrics}
        rows = [{"q": question, "a": target} for target in targets]
        return own_task(rows, name, generation_kwargs={"until": until}, **keys)

    keys = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    rolling = own_task([{"text": "one two three"}], "whole", **keys)
    found = scored(
        plain=choice("plain", "one", ["three", "two"], [1, 1, 1, 0]) | {"chance": 0.5},
        chat=choice("chat", "Toss", ["e", "H", "T and"], [1, 1]) | {"chat": True, "chance": 0},
        ends=writing("ends", "one", [" two three", " two"], ["\n"]),
        stops=writing("stops", "one", [" two"], [" th"]),
        talks=writing("talks", "Toss", ["H", "T", "", "x"], ["\n"]) | {"chat": True},
        whole=rolling | {"metric": "bits_per_byte"},
    )
    tokenizer = loaded.chat.tokenizer
    ((nats, _),) = likelihoods(loaded, [([tokenizer.bos], tokenizer.encode("one two three"))])
    expected = {
        "plain": 0.75,
        "chat": 1,
        "ends": 0.5,
        "stops": 1,
        "talks": 0.25,
        "benchmarks": 0.75,
    }
    expected["whole"] = -nats / math.log(2) / 13
    assert {name: finding.value for name, finding in found.items()} == pytest.approx(expected)
    assert (found["plain"].n, found["plain"].low) == (4, pytest.approx(0.3006, abs=1e-4))


def gsm8k(**files):
    return {"task": "gsm8k", "folder": str(DEFINITIONS / "gsm8k"), "files": files}


def adder(request):
    """Wrong about 3."""
    asked = request["messages"][-1]["content"]
    number = int(asked.rpartition("twice ")[2].partition("?")[0])
    return f"#### {2 * number + (number == 3)}\n\\boxed{{{2 * number + (number == 3)}}}"


@pytest.mark.parametrize("spreadsheet", [False, True])
def test_gsm8k_runs_from_local_files_as_a_task_and_as_an_environment(
    scored, endpoint, tmp_path, spreadsheet
):
    rows = [
        {"question": f"What is twice {n}?", "answer": f"So.\n#### {2 * n}"} for n in range(1, 6)
    ]
    file = jsonl(tmp_path / "test.jsonl", rows)
    if spreadsheet:
        lines = ["\ufeffQuestion;Answer", "", *(f'{r["question"]};"{r["answer"]}"' for r in rows)]
        Path(file := str(tmp_path / "test.csv")).write_text("\r\n".join(lines))
    heard = []
    found = scored(
        *("m", "--url", endpoint(lambda request: heard.append(request) or adder(request))),
        task=gsm8k(test=file, train=file) | {"shots": 2, "chat": True},
        env={"env": {"name": "mathematics", "file": file}},
    )
    assert [(finding.value, finding.n) for finding in found.values()] == [(0.8, 5), (0.8, 5)]
    assert [len(request["messages"]) for request in heard] == [5] * 5 + [1] * 5


def test_an_environment_plays_every_problem_of_its_file(tmp_path):
    file = jsonl(tmp_path / "q.jsonl", [{"question": f"q{n}", "answer": "a"} for n in range(1319)])
    source = EnvConfig(name="knowledge", file=file)
    assert len({p.content["question"] for p in every_problem(source, None)}) == 1319
    assert len(every_problem(source, 10)) == 10


def test_a_group_pools_its_tasks_and_hands_them_its_options(own_task, scored, tmp_path):
    for name, golds in (("first", [1]), ("second", [0, 0, 0])):
        file = own_task([{"a": gold} for gold in golds], name)["files"]["test"]
        data = {"data_files": {"test": file}, "cache_dir": str(tmp_path / "cache")}
        keys = {"doc_to_text": "one", "doc_to_choice": ["two", "e"], "doc_to_target": "a"}
        task = own_task(
            [{"a": g} for g in golds],
            name,
            output_type="multiple_choice",
            dataset_kwargs=data,
            **keys,
        )
    Path(task["folder"], "both.yaml").write_text("{group: both, task: [first, second]}")
    both = {"task": "both", "folder": task["folder"]}
    found = scored(given=both, turned=both | {"options": {"doc_to_choice": ["e", "two"]}})
    assert [(finding.value, finding.n) for finding in found.values()] == [(0.75, 4), (0.25, 4)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task": "gsm8"}, "did you mean `gsm8k`"),
        ({"metric": "exact"}, "did you mean `exact_match`"),
        ({"metric": "exact_match,strict"}, "no filter `strict`"),
        ({"shots": 5}, "cannot be loaded"),
        ({"options": {"doc_to_text": "{{problem}}"}}, "'problem' is undefined"),
        ({"options": {"test_split": "validation"}}, "scored on the split `validation`"),
        ({"task": "humaneval", "folder": str(DEFINITIONS / "humaneval")}, "outside the sandbox"),
    ],
)
def test_a_mistaken_benchmark_is_refused_before_any_work(recipe, refused, tmp_path, changes, cause):
    file = jsonl(tmp_path / "test.jsonl", [{"question": "What?", "answer": "#### 1"}])
    said = refused("plan", recipe({"benchmarks": {"b": gsm8k(test=file) | {"shots": 0} | changes}}))
    assert "evaluate.benchmarks.b: " in said and cause in said


def test_a_broken_record_is_named_and_not_left_out(recipe, refused, tmp_path):
    file = Path(jsonl(tmp_path / "test.jsonl", [{"question": "What?", "answer": "1"}] * 200))
    file.write_text(file.read_text() + '{"question": \n')
    assert "test.jsonl:201" in refused("plan", recipe({"benchmarks": {"b": gsm8k(test=str(file))}}))


def test_one_node_is_planned_without_the_network(capsys):
    main(["plan", "one-node", "--site", "node", "--json"])
    forecast = json.loads(capsys.readouterr().out)
    assert forecast["fits"] and forecast["stages"][-1]["name"] == "release"
    assert any("Hub were not read" in warning for warning in forecast["warnings"])


@pytest.mark.parametrize(
    ("name", "task", "folder"),
    [
        ("arc-easy", "arc_easy", "arc"),
        ("arc-challenge", "arc_challenge", "arc"),
        ("mmlu", "mmlu_anatomy", "mmlu/default"),
    ],
)
def test_one_node_asks_its_questions_as_it_taught_them(name, task, folder, tmp_path):
    from k3.eval.benchmarks.models import RemoteModel
    from k3.eval.benchmarks.tasks import load_tasks

    row = {"question": "Which?", "choices": ["w", "x", "y", "z"], "answer": 2}
    taught = build(EnvConfig(name="knowledge", file=jsonl(tmp_path / "taught.jsonl", [row])))
    (problem,) = every_problem(EnvConfig(name="knowledge", file=str(tmp_path / "taught.jsonl")), 1)
    if folder == "arc":
        choices = {"text": row["choices"], "label": list("1234")}
        row = {"question": "Which?", "choices": choices, "answerKey": "3"}
    local = {"task": task, "folder": str(DEFINITIONS / folder)}
    local["files"] = {"test": jsonl(tmp_path / "test.jsonl", [row])}
    config = BenchmarkConfig(
        **load_recipe("one-node").evaluate.benchmarks[name].model_dump() | local
    )
    asked = []

    class Oracle(RemoteModel):
        def loglikelihood(self, requests):
            asked.extend((*self._conversation(r.args[0]), r.args[1]) for r in requests)
            return [(-float(request.args[1] != " C"), False) for request in requests]

    assert load_tasks(config).run(Oracle(None, config, None), "", "").top.tolist() == [1]
    prompt = taught.prompt(problem.content)
    assert asked == [(prompt, "Answer:", f" {letter}") for letter in "ABCD"]
