import lzma
import math

import numpy as np
import pytest

from k3.chat import ChatFormat, train_tokenizer
from k3.config.compute import Compute
from k3.data.corpus import CorpusEntry
from k3.eval.environments import DomainScores, gain_kept, rl_findings
from k3.eval.evaluator import Answers, EpisodeResult, LoadedModel
from k3.eval.statistics import aim, mean, share
from k3.eval.text import Readings, pretraining_findings


def test_a_share_has_wilsons_interval():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion": 81 of 263.
    finding = share("", "", [True] * 81 + [False] * 182)
    assert (finding.low, finding.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_the_bootstrap_agrees_with_the_normal_interval():
    values = np.random.default_rng(0).normal(3, 2, 900)
    finding, half = mean("", "", values), 1.96 * values.std() / 30
    assert finding.low == pytest.approx(values.mean() - half, abs=0.02)
    assert finding.high == pytest.approx(values.mean() + half, abs=0.02)


@pytest.mark.parametrize(("hits", "met"), [(1, False), (5, True), (9, False)])
def test_a_finding_must_meet_all_its_targets(hits, met):
    finding = aim(aim(share("", "", np.arange(10) < hits), ">=", 0.15), "<=", 0.8)
    assert (finding.met, finding.target) == (met, ">= 15%, <= 80%")


def test_a_uniform_model_costs_log_vocabulary_bits_a_token(tiny):
    model, documents = tiny(vocab_size=512), ["é" * 40, "abc"]
    model.lm_head.weight.data.zero_()
    bytes_only = train_tokenizer(["x"], 512)
    examinee = LoadedModel(model, ChatFormat(bytes_only), Compute())
    readings = Readings.of(
        examinee, [CorpusEntry(documents[0], "web"), CorpusEntry(documents[1], "code")], 16
    )
    ours, code, web, xz, difference, *_ = pretraining_findings(readings)
    assert (code.key, code.value) == ("bits_per_byte/code", pytest.approx(9 * 4 / 3))
    assert (web.key, web.value) == ("bits_per_byte/web", pytest.approx(9 * 81 / 80))
    assert ours.value == pytest.approx(math.log2(512) * (83 + 2) / 83)
    assert xz.value == 8 * sum(len(lzma.compress(d.encode(), preset=9)) for d in documents) / 83
    assert difference.value == pytest.approx(ours.value - xz.value)


def marks(hits, low, high, longest):
    def answers(spent):
        return Answers([EpisodeResult(reward=float(i < hits), spent=spent) for i in range(20)])

    sampled = {"low": answers(low), "high": answers(high), "max": answers(longest)}
    return DomainScores("general", sampled, sampled["max"])


def test_a_specialist_is_held_to_its_gain_its_length_and_its_budget():
    budgets = {"low": np.full(20, 5.0), "high": np.full(20, 8.0)}
    findings = rl_findings(marks(10, 9, 8, 9), marks(11, 5, 9, 8), budgets)
    assert {f.measure: (round(f.value, 2), f.met) for f in findings if f.target} == {
        "general: gain over SFT at max": (0.05, False),
        "general: tokens at high": (9, True),
        "general: tokens at max": (8, False),
        "general: success within low's budget, gain over SFT": (0.55, True),
        "general: success within high's budget, gain over SFT": (-0.5, False),
    }


def test_the_share_of_the_gain_that_the_student_keeps():
    sft, teacher, student = ([marks(hits, 1, 2, 3)] for hits in (8, 18, 15))
    kept = gain_kept(sft, teacher, student)
    assert (kept.value, kept.met) == (pytest.approx(0.7), False)
    assert gain_kept(teacher, student, sft).met is False
