"""`k3 eval`, on a model that tosses a coin."""

import json
from dataclasses import replace

import pytest
import torch

from k3.chat import Tokenizer
from k3.cli.main import main
from k3.config.compute import Compute
from k3.config.evaluate import Gate, NeedleConfig
from k3.errors import UserError
from k3.eval import needle
from k3.eval.gates import verdicts
from k3.eval.text import likelihoods
from k3.records.results import Finding, Results


def test_a_fair_coin_passes_as_often_as_chance_says(recipe, tosser, evaluated):
    path = recipe({"pass_at_k": {"problems": 40, "samples": 3}})
    found, _ = evaluated(tosser, "--recipe", path, "--only=pass@k")
    for k in (1, 2, 3):
        values = [found["model", f"pass@{k}/{d}"].value for d in ("general", "agent", "coding")]
        assert sum(values) / 3 == pytest.approx(1 - 0.5**k, abs=0.1)


def test_a_model_does_not_differ_from_itself(recipe, tosser, evaluated, tmp_path):
    (text := tmp_path / "text.jsonl").write_text('{"text": "one two"}\n{"text": "three"}\n')
    found, _ = evaluated(tosser, "--against", tosser, "--recipe", recipe(), "--text", text)
    differences = {key: f for (stage, key), f in found.items() if stage == "difference"}
    assert {"bits_per_byte", "needle", "pass@2/agent", "tokens/agent/low"} <= differences.keys()
    assert {f.value for key, f in differences.items() if "per_success" not in key} == {0}
    assert differences["success/agent/max"].high > 0, "twelve problems cannot prove it"


def test_a_failed_gate_is_the_commands_status(recipe, tosser, capsys):
    path = recipe({"gates": [{"score": "needle", "at_least": 0.5}]})
    with pytest.raises(SystemExit, match="1"):
        main(["eval", str(tosser), "--recipe", str(path), "--only=needle"])
    assert capsys.readouterr().out.split()[-5:] == ["needle", ">=", "0.5", "0", "NO"]


def test_likelihoods_are_those_of_the_logits(loaded):
    encode, bos = loaded.chat.tokenizer.encode, loaded.chat.tokenizer.bos
    texts = [("one", " two three"), ("one", ""), ("", "one two"), ("one two", " two, T")]
    pairs = [([bos, *encode(given)], encode(rest)) for given, rest in texts]
    found = likelihoods(replace(loaded, compute=Compute(micro_batch_tokens=6)), pairs)
    for (given, rest), (value, _) in zip(pairs, found, strict=True):
        with torch.no_grad():
            log_probs = loaded.model.logits(torch.tensor([given + rest]))[0].log_softmax(1)
        naive = sum(float(log_probs[len(given) - 1 + i, token]) for i, token in enumerate(rest))
        assert value == pytest.approx(naive, abs=1e-3)
    assert [greedy for _, greedy in found] == [True, True, True, False]


def test_a_model_that_copies_completes_every_needle(loaded, monkeypatch):
    def copies(loaded, pairs):
        for given, rest in (map(Tokenizer.decode, [loaded.chat.tokenizer] * 2, p) for p in pairs):
            earlier, _, start = given.rpartition("\n")
            yield 0.0, earlier.count(start) == 1 and f"{start}{rest}." in earlier

    monkeypatch.setattr(needle, "likelihoods", copies)
    assert needle.completed(loaded, 32, NeedleConfig(), "test").found.all()


@pytest.mark.parametrize(
    ("gate", "passed"),
    [
        ({"at_least": 0.5}, [True]),
        ({"at_least": 0.5, "confident": True}, [False]),
        ({"at_least": 0.4, "at_most": 0.55, "confident": True}, [True, False]),
        ({"score": "absent", "at_most": 1}, [False]),
        ({"score": "nan", "at_least": 0, "at_most": 1}, [False, False]),
    ],
)
def test_a_gate_holds_the_value_or_its_interval(gate, passed):
    findings = [
        Finding("", "", 0.5, 9, 0.4, 0.6, key="s"),
        Finding("", "", float("nan"), 9, key="nan"),
    ]
    assert [v.passed for v in verdicts([Gate(**{"score": "s"} | gate)], findings)] == passed


@pytest.mark.parametrize(
    ("gate", "cause"),
    [
        ({"score": "sucess/agent/max", "at_least": 0.5}, "did you mean `success/agent/max`"),
        ({"score": "pass@8/agent", "at_least": 0.5}, "measures no `pass@8/agent`"),
        ({"score": "needle", "at_least": 70}, "write 70% as 0.7"),
        ({"score": "needle"}, "give at_least or at_most"),
        ({"score": "needle", "at_least": 0.6, "at_most": 0.5}, "at_least is above at_most"),
    ],
)
def test_an_impossible_gate_is_refused_before_any_work(recipe, refused, gate, cause):
    said = refused("plan", recipe({"gates": [gate]}))
    assert cause in said and "evaluate.gates" in said


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"{", "not JSON"),
        (b"[]", "version 1, not None"),
        (json.dumps({"version": 1, "findings": [{"stage": "sft"}]}).encode(), "findings.0.measure"),
    ],
)
def test_results_of_another_kind_are_refused(raw, cause):
    with pytest.raises(UserError, match=cause):
        Results.loads(raw)
