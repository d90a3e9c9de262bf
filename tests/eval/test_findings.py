import lzma
import math

import numpy as np
import pytest

from k3.chat import ChatFormat, train_tokenizer
from k3.config.compute import Compute
from k3.data.corpus import CorpusEntry
from k3.eval.evaluator import LoadedModel
from k3.eval.statistics import gain, mean, share, with_target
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
    finding = with_target(with_target(share("", "", np.arange(10) < hits), ">=", 0.15), "<=", 0.8)
    assert (finding.met, finding.target) == (met, ">= 15%, <= 80%")


def test_a_uniform_model_costs_log_vocabulary_bits_a_token(tiny):
    model, documents = tiny(vocab_size=512), ["é" * 40, "abc"]
    model.lm_head.weight.data.zero_()
    bytes_only = train_tokenizer(["x"], 512)
    loaded = LoadedModel(model, ChatFormat(bytes_only), Compute())
    readings = Readings.of(
        loaded, [CorpusEntry(documents[0], "web"), CorpusEntry(documents[1], "code")], 16
    )
    ours, code, web, xz, difference, *_ = pretraining_findings(readings)
    assert (code.key, code.value) == ("bits_per_byte/code", pytest.approx(9 * 4 / 3))
    assert (web.key, web.value) == ("bits_per_byte/web", pytest.approx(9 * 81 / 80))
    assert ours.value == pytest.approx(math.log2(512) * (83 + 2) / 83)
    assert xz.value == 8 * sum(len(lzma.compress(d.encode(), preset=9)) for d in documents) / 83
    assert difference.value == pytest.approx(ours.value - xz.value)


def test_rewards_of_any_size_keep_their_unit_and_abstentions_are_left_out():
    ours, theirs = np.array([3.0, -1.0, np.nan, 4.0]), np.array([1.0, np.nan, 0.0, 1.0])
    alone, paired = share("", "", ours), gain("", "", ours, theirs)
    assert (alone.value, alone.n, alone.percent) == (2, 3, False)
    assert (paired.value, paired.n, paired.percent) == (2.5, 2, False)
    assert share("", "", [np.nan]).n == 0
