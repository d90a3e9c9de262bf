"""`k3 eval --file`: each reply with its verdict, and the problems that flipped."""

import json
import re
from pathlib import Path

import pytest

from k3.cli.main import main
from k3.eval import files

SUMS = [{"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(1, 9)]


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def adder(knows):
    def answer(request):
        n = int(re.search(r"What is (\d+)", request["messages"][-1]["content"])[1])
        return f"\\boxed{{{2 * n if knows(n) else 0}}}"

    return answer


@pytest.fixture
def sums(tmp_path):
    return written(tmp_path / "sums.jsonl", SUMS)


@pytest.fixture
def scored(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("K3_HOME", str(tmp_path / "home"))

    def run(*arguments):
        capsys.readouterr()
        main(["eval", *map(str, arguments), "--json"])
        document = json.loads(capsys.readouterr().out)
        with Path(document["file"]).open() as file:
            assert [json.loads(line) for line in file] == document["replies"]
        return {(f["stage"], f["key"]): f for f in document["findings"]}, document

    return run


def test_two_models_flip_on_the_problems_that_only_one_knows(sums, endpoint, scored, capsys):
    urls = endpoint(adder(lambda n: n <= 6)), endpoint(adder(lambda n: n in (1, 2, 8)))
    arguments = ("new", "--url", urls[0], "--against", "old", "--against-url", urls[1])
    found, document = scored(*arguments, "--file", sums)
    values = [found[stage, "success"]["value"] for stage in ("model", "against", "difference")]
    assert values == [6 / 8, 3 / 8, 3 / 8]
    assert [(f["problem"], f["model"]) for f in document["flipped"]] == [
        *((n, 1) for n in (3, 4, 5, 6)),
        (8, 0),
    ]
    last = document["replies"][7]
    assert (last["model"], last["verdict"], last["reply"]) == ("new", "wrong", "\\boxed{0}")
    assert "What is 8 + 8?" in last["prompt"]

    main(["eval", *arguments, "--file", str(sums)])
    said = capsys.readouterr().out
    assert "better than old on 4: 3, 4, 5, 6" in said and "worse than old on 1: 8" in said


def test_saved_replies_stand_in_for_their_model(sums, endpoint, scored, refused, tmp_path):
    old, saved = endpoint(adder(lambda n: n in (1, 2, 8))), tmp_path / "old.jsonl"
    scored("old", "--url", old, "--file", sums, "--out", saved)
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n\r\n"))
    new = ("new", "--url", endpoint(adder(lambda n: n <= 6)), "--file", sums, "--limit", 6)
    _, live = scored(*new, "--against", "old", "--against-url", old)
    _, kept = scored(*new, "--against", saved)
    assert live["flipped"] and {**kept, "file": ""} == {**live, "file": ""}

    other = written(tmp_path / "other.jsonl", [*SUMS[:7], SUMS[7] | {"answer": "0"}])
    assert "no reply to 1 of these 8 problems" in refused("eval", saved, "--file", other)
    assert "no reply to 8 of" in refused("eval", saved, "--file", sums, "--max-tokens", 9)
    assert "sums.jsonl:1: not a reply that k3 eval wrote" in refused("eval", sums, "--file", sums)
    assert "need the --file" in refused("eval", saved)


def test_ifeval_is_scored_by_prompt_and_by_instruction(endpoint, scored, tmp_path):
    rules = ["punctuation:no_comma", "change_case:english_lowercase", "startend:quotation"]
    rows = [
        {"key": n, "prompt": "Greet me.", "instruction_id_list": rules[:n], "kwargs": [{}] * n}
        for n in (1, 3)
    ]
    url = endpoint(lambda _: "hello there and welcome to the house of my family")
    found, document = scored("m", "--url", url, "--file", written(tmp_path / "if.jsonl", rows))
    assert [found["model", key]["value"] for key in ("success", "instructions")] == [1 / 2, 3 / 4]
    assert document["replies"][1]["instructions"][2] == ["startend:quotation", False]


def test_what_was_answered_before_a_fault_is_on_disk(
    sums, endpoint, refused, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "AT_ONCE", 3)
    right = adder(lambda n: True)
    url = endpoint(lambda r: (400, {"error": "no"}) if "7 + 7" in str(r["messages"]) else right(r))
    arguments = ("eval", "m", "--url", url, "--file", sums, "--out", tmp_path / "out.jsonl")
    refused(*arguments)
    assert "File exists" in refused(*arguments)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["verdict"] for line in lines] == ["correct"] * 6


def test_a_transformers_folder_is_scored_by_reward_functions(published, recipe, scored, tmp_path):
    rows = [{"prompt": f"Say {word}", "worth": n} for n, word in enumerate(("a", "b", "c", "d"))]
    arguments = ("--reward", "coins:worth", "--max-tokens", 3)
    found, document = scored(published(), "--file", written(tmp_path / "p.jsonl", rows), *arguments)
    assert [row["reward"] for row in document["replies"]] == [None, 10, 20, 30]
    assert document["replies"][0]["verdict"] == "abstained"
    assert max(row["tokens"] for row in document["replies"]) <= 3
    mean = found["model", "success"]
    assert (mean["value"], mean["n"], mean["percent"]) == (20, 3, False)


@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("gsm8k-test.jsonl", "mathematics"),
        ("HumanEval.jsonl.gz", "functions"),
        ("ifeval.jsonl", "instructions"),
        ("bfcl/BFCL_v4_simple_python.json", "function_calls"),
    ],
)
def test_a_public_file_is_recognised(shared, name, env):
    assert files.environment_for(str(shared / "data" / name)) == env


def test_a_limit_takes_the_same_problems_each_time(shared, endpoint, scored):
    heard = []
    url = endpoint(lambda request: heard.append(request["max_tokens"]) or "No.")
    arguments = ("m", "--url", url, "--file", shared / "data/ifeval.jsonl", "--limit", 5)
    first, second = (scored(*arguments, "--max-tokens", 7)[1]["replies"] for _ in range(2))
    assert first == second and len({row["id"] for row in first}) == 5 and set(heard) == {7}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--limit", "3"], "--limit needs --file"),
        (["--file", "SUMS", "--limit", "0"], "--limit must be 1 or more"),
        (["--file", "SUMS", "--only", "text"], "--only does not go with --file"),
        (["--file", "SUMS", "--env", "mathematic"], "did you mean 'mathematics'"),
        (["--file", "SUMS", "--reward", "nowhere:f"], "nowhere"),
        (["--file", "absent.jsonl"], "absent.jsonl"),
        (["--file", "PROMPTS"], "--reward"),
    ],
)
def test_a_mistake_is_named_before_a_model_is_asked(sums, endpoint, refused, arguments, cause):
    heard, prompts = [], written(sums.with_name("prompts.jsonl"), [{"prompt": "Hello"}])
    given = [{"SUMS": sums, "PROMPTS": prompts}.get(argument, argument) for argument in arguments]
    assert cause in refused("eval", "m", "--url", endpoint(heard.append), *given) and not heard
