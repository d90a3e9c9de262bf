"""How a run ends: in the terminal, and at the top of its report."""

import dataclasses

import numpy as np
import pytest

from k3.config import load_site
from k3.config.tasks import DOMAINS, EFFORTS
from k3.eval.statistics import Sample, with_target
from k3.pipeline.report.page import render
from k3.pipeline.report.summary import RunSummary
from k3.pipeline.report.terminal import print_closing
from k3.pipeline.report.verdict import RunVerdict
from k3.pipeline.run import Plan, Run
from k3.records.results import Finding, Gain, Results, Verdict
from tests.lineage.test_report import Page


def gain(stage, name, before, after, **kind):
    """Of 100 problems, each model solves so many first ones."""
    old, new = (Sample("", name, (np.arange(100) < hits).astype(float)) for hits in (before, after))
    return Gain(stage, "sft", name, old.finding(""), new.finding(""), new.less(old, ""), **kind)


def target(value):
    return with_target(Finding("rl", "gain", value, 100, percent=True), ">=", 0.1)


BETTER, SAME, WORSE = (gain("release", "general", 40, hits) for hits in (70, 41, 10))


@pytest.mark.parametrize(
    ("results", "said", "tone"),
    [
        (Results(), "finished in", "plain"),
        (Results(gains=(BETTER,)), "it is better than sft", "good"),
        (Results(gains=(SAME,)), "but shows no clear gain over sft", "warn"),
        (Results((target(0.2),), gains=(WORSE,)), "but is worse than sft at general", "bad"),
        (Results((target(0.2), target(0)), gains=(BETTER,)), "but missed 1 of 2 targets", "warn"),
        (Results((target(0.2),)), "it met 1 of 1 targets", "good"),
        (Results(verdicts=(Verdict("a >= 1", 0, False),)), "so it is not promoted", "bad"),
    ],
)
def test_the_first_line_says_whether_it_succeeded(whole, results, said, tone):
    summary = dataclasses.replace(RunSummary.of(whole.store, whole.first), results=results)
    headline = RunVerdict.of(summary).headline
    assert said in headline.text and headline.tone == tone
    assert ("succeeded" in headline.text) == (tone == "good")


def test_nine_specialists_and_many_misses_end_in_about_fifteen_lines(whole, monkeypatch, capsys):
    gains = [gain(f"rl-{d}-{e}", d, 40, 60) for d in DOMAINS for e in EFFORTS]
    gains += [gain(stage, d, 40, 55) for stage in ("distill", "release") for d in DOMAINS]
    gains += [gain("release", "repeats", 0, 30, lower_is_better=True)]
    results = Results(tuple(target(n / 1000) for n in range(25)), gains=tuple(gains))
    monkeypatch.setattr("k3.pipeline.report.summary.results_of", lambda *_: results)
    plan = Plan(recipe=None, site=load_site(whole.site), wanted={})
    print_closing(Run(id=whole.first.id, plan=plan, site_name=""))

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.strip().splitlines()]
    assert "but missed 25 of 25 targets" in lines[0] and len(lines) <= 17
    assert "rl-agent-max vs sft agent 40% -> 60% (+20 [11, 28])" in lines
    assert any(line.endswith("(and 22 more in the report)") for line in lines)
    assert any(line.startswith("More replies repeat the request") for line in lines)
    assert "k3 eval release --against sft" in lines
    page = Page(render(whole.store, whole.first))
    assert page.of("h2")[0] == lines[0] and sum("not >= 10%" in t for t in page.of("li")) == 25


def test_a_warning_of_training_reaches_the_verdict_and_the_report_from_the_cache_too(lab, cli):
    lab.during["data"] = lambda job: job.warn("97% of <replies> do not parse")
    for _ in range(2):
        run = lab.run(until="data")
        assert "data: 97% of <replies> do not parse" in Page(render(lab.store, run)).of("li")
    assert run.outcomes["data"].cached
    assert "Warning: data: 97% of <replies> do not parse" in cli(lab, "show")
