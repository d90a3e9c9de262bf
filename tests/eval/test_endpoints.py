"""`k3 eval` of servers whose true scores are known."""

import re

import pytest

from k3.chat.openai import message_to_openai
from k3.data.synthetic import digits
from k3.records.message import Message

ARITHMETIC = {"envs": [{"name": "arithmetic"}], "max_tokens": 50}


def counted(text, written, finish="stop"):
    usage = {"prompt_tokens": 9, "completion_tokens": written}
    usage["completion_tokens_details"] = {"reasoning_tokens": written - 1}
    choice = {"message": {"content": text}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": usage}


def calculator(request):
    """Right at `high` and above, and at `low` only about even numbers."""
    asked, effort = request["messages"][-1]["content"], request["reasoning_effort"]
    if asked == "Toss":
        return counted("H", 1000, "length")
    value = eval(asked.removeprefix("Compute "))
    return counted(str(value - value % 2 * (effort == "low")), 4 if effort == "low" else 10)


def test_an_endpoint_is_measured_at_every_effort(recipe, endpoint, evaluated):
    path = recipe({"problems": 20}, general=ARITHMETIC)
    found, _ = evaluated(
        "m", "--url", endpoint(calculator), "--recipe", path, "--only=environments"
    )
    value = {key: finding.value for (_, key), finding in found.items()}
    assert 0 < value["success/general/low"] < value["success/general/high"] == 1
    assert (value["tokens/general/low"], value["tokens_per_success/general/max"]) == (3, 10)
    assert value["tokens_per_success/general/low"] == pytest.approx(
        4 / value["success/general/low"]
    )
    assert value["success/agent/max"] == 0, "a reply that is cut short earns nothing"
    assert found.pop(("model", "repeats")).n == 60, "it is of all three domains"
    assert {finding.n for finding in found.values()} == {20}


def test_two_endpoints_meet_the_same_problems_and_only_their_own_key(
    recipe, endpoint, evaluated, monkeypatch
):
    monkeypatch.setenv("FIRST", "secret")
    heard = {"first": [], "second": []}

    def server(name, side):
        return endpoint(lambda request: heard[name].append(request) or side)

    found, _ = evaluated(
        *("a", "--url", server("first", "H"), "--api-key-env", "FIRST"),
        *("--against", "b", "--against-url", server("second", "T")),
        *("--recipe", recipe(general=ARITHMETIC), "--only=pass@k", "--efforts=a,b,c"),
    )
    first, second = (sorted(str((r["messages"], r["seed"])) for r in h) for h in heard.values())
    assert first == second and len(set(first)) == 3 * 4 * 2
    sent = [{(r["model"], r["key"], r["reasoning_effort"]) for r in h} for h in heard.values()]
    assert sent == [{("a", "Bearer secret", "c")}, {("b", None, "c")}]
    values = [found[stage, "pass@2/agent"].value for stage in ("model", "against", "difference")]
    assert values == [1, 0, 1]


def test_counts_that_an_endpoint_does_not_report_are_left_out(recipe, endpoint, evaluated):
    url, path = endpoint(lambda request: "T" if "reasoning_effort" in request else "H"), recipe()
    found, _ = evaluated("m", "--url", url, "--recipe", path, "--only=environments", "--efforts=")
    values = {(key.partition("/")[0], f.value) for (_, key), f in found.items()}
    assert values == {("success", 1), ("repeats", 0)}


def test_the_needle_map_shows_how_far_back_a_model_sees(recipe, endpoint, evaluated):
    def short_sighted(request):
        _, log, question, _ = request["messages"][0]["content"].split("\n\n")
        crate = re.search(r"\d+", question)[0]
        seen = re.search(rf"Crate {crate} went to bay (\d+)", "\n".join(log.splitlines()[-20:]))
        return f"Answer: {seen and seen[1]}"

    path = recipe({"needle": {"lines": [16, 32, 64], "depths": 3, "samples": 2}})
    found, results = evaluated(
        "m", "--url", endpoint(short_sighted), "--recipe", path, "--only=needle"
    )
    assert [cell.depth for cell in results.needle] == [0, 0.5, 1] * 3
    assert [cell.found.value for cell in results.needle] == [1, 1, 1, 0, 1, 1, 0, 0, 1]
    assert found["model", "needle"].value == pytest.approx(2 / 3)


def test_a_model_that_looks_fails_when_the_picture_is_withheld(recipe, endpoint, evaluated):
    def picture(message):
        return message["content"][0]["image_url"]["url"]

    known = {picture(message_to_openai(Message("user", (d.image,)))): d.label for d in digits()}
    url = endpoint(lambda request: str(known.get(picture(request["messages"][0]))))
    path = recipe(general={"envs": [{"name": "digits"}]})
    found, _ = evaluated("m", "--url", url, "--recipe", path, "--only=vision")
    assert {key: finding.value for (_, key), finding in found.items()} == {
        "vision/general/digits/seen": 1,
        "vision/general/digits/withheld": 0,
    }


def test_a_refusal_is_reported_and_not_scored(recipe, endpoint, refused):
    url = endpoint(lambda request: (400, {"error": "unknown reasoning_effort"}))
    said = refused("eval", "m", "--url", url, "--recipe", recipe(), "--only=pass@k")
    assert "unknown reasoning_effort" in said


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--url", "localhost:8000"], "--url must start with http"),
        (["--url", "URL", "--concurrency", "0"], "--concurrency must be 1 or more"),
        (["--url", "URL", "--efforts", "low,high"], "three names"),
        (["--url", "URL", "--against-url", "URL"], "need --against"),
        (["--url", "URL", "--only", "text"], "no likelihoods"),
        (["--url", "URL", "--only", "benchmarks"], "nothing to measure"),
        (["--url", "URL", "--api-key-env", "K3_UNSET"], "K3_UNSET is not set"),
        (["--api-key-env", "KEY"], "needs --url"),
    ],
)
def test_a_mistaken_option_is_named(recipe, endpoint, refused, arguments, cause):
    url = endpoint(lambda request: "H")
    given = [url if argument == "URL" else argument for argument in arguments]
    assert cause in refused("eval", "m", "--recipe", recipe(), *given)
