"""The search and the conclusions, on made-up trials whose truth is known."""

import json
import math

import numpy as np
import pytest
from scipy import optimize, stats

from k3.config.load import BUILT_IN
from k3.errors import UserError
from k3.pipeline.experiments import design
from k3.pipeline.experiments.conclusions import conclude, fit
from k3.pipeline.experiments.design import (
    PILOT_STEPS,
    TrialResult,
    next_attempts,
    pretraining_flops,
)


def study_of(kind="ablate", **keys):
    document = {"name": "test", "recipe": {"extends": "pico"}, "until": "pretrain-1"} | keys
    return design.comparison(kind, json.dumps(document), [], "")


def finish(study, loss):
    """`loss(point, attempt, flops)`; None diverges."""
    while attempts := next_attempts(study):
        results = []
        for attempt in attempts:
            point = study.points[attempt.point]
            flops = pretraining_flops(point.recipe, "pretrain-1")
            value = loss(point, attempt, flops)
            metrics = {"bits_per_byte": value, "dev_bits_per_byte": value} if value else {}
            results.append(TrialResult(attempt=attempt, flops=flops, metrics=metrics))
        study = study.after(results)
    return conclude(study)


@pytest.mark.parametrize("file", sorted((BUILT_IN / "experiments").iterdir()), ids=lambda f: f.stem)
def test_a_built_in_experiments_arms_differ_and_spend_alike(file):
    kind = "scaling" if "\nrungs:" in file.read_text() else "ablate"
    points = design.comparison(kind, file.stem, [], "").points
    assert len({(p.recipe.model_dump_json(), p.until, p.rounded) for p in points}) == len(points)
    for point in points:
        if point.until.startswith("pretrain"):
            first = next(other for other in points if other.rung == point.rung)
            spent = [pretraining_flops(p.recipe, p.until) for p in (point, first)]
            assert spent[0] == pytest.approx(spent[1], rel=0.02)


def test_a_cheaper_arm_trains_for_longer():
    full, half = study_of(arms={"a": {}, "b": {"recipe": {"model": {"layers": 2}}}}).points
    assert full.recipe.pretrain.phases[0].steps < half.recipe.pretrain.phases[0].steps
    assert full.recipe.pretrain.phases[1:] == half.recipe.pretrain.phases[1:]


def test_each_arm_finds_its_own_rate_beyond_the_grid_and_past_divergence():
    best = {"inside": 0.02, "above": 0.08, "below": 0.005, "far": 1e-6}

    def loss(point, attempt, flops):
        return None if attempt.lr > 0.1 else 2 + math.log(attempt.lr / best[point.arm]) ** 2

    rows = finish(study_of(lr=[0.01, 0.02, 0.04], arms={arm: {} for arm in best}), loss).rows
    assert [row.lr for row in rows] == [0.02, 0.08, 0.005, 0.00125]
    assert [row.lr_at_edge for row in rows] == [False, False, False, True]
    for row in rows:
        assert [(t.attempt.seed, t.attempt.lr) for t in row.trials] == [
            (s, row.lr) for s in range(3)
        ]


def test_differences_are_paired_by_seed_and_leave_out_what_diverged():
    losses = {"a": [3.0, 4.0, 5.0, 6.0], "b": [3.1, 4.2, None, 6.15]}
    found = finish(
        study_of(seeds=4, arms={"a": {}, "b": {}}), lambda p, a, _: losses[p.arm][a.seed]
    )
    gap = found.rows[1].differences["bits_per_byte"]
    wanted = stats.ttest_rel([3.1, 4.2, 6.15], [3, 4, 6]).confidence_interval()
    assert (gap.value, gap.low, gap.high) == pytest.approx((0.15, *wanted))
    assert found.rows[1].diverged == 1


def test_more_sft_spends_what_rl_spent():
    arms = {"rl": {"until": "rl-agent-max"}, "sft": {"until": "more-sft"}}
    study = study_of(arms=arms, seeds_from="rl-general-max")
    while attempts := next_attempts(study):
        spent = [7 * a.steps if a.steps else 690 + 10 * a.seed for a in attempts]
        study = study.after(
            [
                TrialResult(attempt=a, flops=flops, metrics={"dev_success": 0.5})
                for a, flops in zip(attempts, spent, strict=True)
            ]
        )
    assert [result.attempt.steps for result in study.of(1)] == [PILOT_STEPS, 100, 100, 100]


def test_the_law_is_scipys_least_squares():
    flops = np.repeat([1e10, 3e10, 1e11, 3e11], 3)
    losses = 1.5 + 2 * (flops / 1e10) ** -0.3 + np.random.default_rng(0).normal(0, 0.02, 12)
    wanted, _ = optimize.curve_fit(lambda c, e, a, k: e + a * c**-k, flops / 1e10, losses)
    laws = fit(flops, losses)
    assert (laws.floor[0], laws.excess[0], laws.exponent[0]) == pytest.approx(wanted, rel=0.01)


def test_the_laws_interval_mostly_holds_the_truth():
    flops, held = np.repeat([1, 3, 9, 27], 3), 0
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(0, 0.02, 12)
        low, high = np.quantile(fit(flops, 1.5 + 2 * flops**-0.3 + noise).loss(81), [0.025, 0.975])
        held += low < 1.5 + 2 * 81**-0.3 < high
        assert high - low < 0.25
    assert held >= 16


@pytest.mark.parametrize(("bend", "met"), [(1, True), (1.05, False)])
def test_scaling_recovers_a_multiplier_and_never_sees_the_last_rung(bend, met):
    def loss(point, attempt, flops):
        worth, best = flops / 1e11 / (1 if point.arm == "k3" else 2.5), 0.04 / 2**point.rung
        return (1.5 + 2 * worth**-0.3) * (bend if point.rung == 3 else 1) + abs(attempt.lr - best)

    rungs = [{"flops": 1e11 * 4**rung} for rung in range(4)]
    found = finish(
        study_of("scaling", rungs=rungs, lr=[0.01, 0.02], arms={"k3": {}, "k2": {}}), loss
    )
    [only] = found.rows[-1].tuning
    assert only.attempt.lr == pytest.approx(0.005, rel=0.02)
    assert [law.met for law in found.laws] == [met, met]
    assert found.laws[0].error == pytest.approx(1 / bend - 1, abs=0.002)
    if met:
        assert [m.times.value for m in found.multipliers] == pytest.approx([2.5] * 4, rel=0.02)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("arms: {a: {recipe: {model: {blocksize: 2}}}}", "`model.blocksize`; did you mean"),
        ("arms: {a: {recipe: {model: {moe: {chosen: 99}}}}}", "must be less than experts"),
        ("until: pretrain-5", "`until` cannot be `pretrain-5`"),
        ("arms: {a: {}, b: {until: sft}}", "are not measured alike"),
        ("arms: {a: {until: sft}, b: {until: more-sft}}", "must be a `max` specialist"),
        ("seeds_from: sft", "`seeds_from` cannot be `sft`"),
        ("seeds: 5000", "more than 1000 trials"),
        ("rungs: [{}]", "is for `k3 scaling`"),
        ("measures: {other_text: absent.txt}", "there is no file or folder"),
        ("lr: 0.01", "`lr` should be a list"),
    ],
)
def test_a_mistake_names_its_line(tmp_path, line, message):
    file = tmp_path / "mine.yaml"
    file.write_text(f"\ufeffname: mine\r\nrecipe: {{extends: pico}}\r\n{line}\r\n")
    with pytest.raises(UserError, match=f"mine.yaml:3: .*{message}"):
        design.comparison("ablate", str(file), [], "")


def test_a_sweep_makes_every_combination():
    over = ["model.situ=null,[2, 9]", "sft.optimizer.lr=1e-3,3e-3"]
    points = design.sweep("pico", over, [], "", until="sft", seeds=1, seeds_from="sft").points
    found = [(p.recipe.model.situ, p.recipe.sft.optimizer.lr) for p in points]
    assert found == [(None, 1e-3), (None, 3e-3), ((2, 9), 1e-3), ((2, 9), 3e-3)]


@pytest.mark.parametrize(
    ("over", "message"),
    [
        (["sft.steps"], "--over sft.steps: expected KEY=VALUE"),
        (["sft.steps=1,x"], "should be a whole number"),
        (["sft.steps=1", "sft.steps=2"], "twice"),
    ],
)
def test_a_wrong_axis_is_refused(over, message):
    with pytest.raises(UserError, match=message):
        design.sweep("pico", over, [], "", until="sft", seeds=1, seeds_from="sft")
