"""What SFT, each specialist and the student achieve in one domain, against each other."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from k3.config.tasks import EFFORTS, Effort
from k3.eval.environments import Marks
from k3.eval.intervals import Values, aim, gain, ratio, share
from k3.records.finding import Finding
from k3.records.results import Score, Subject

PARSED = 0.95
SFT_SUCCESS = (0.15, 0.80)
RL_GAIN = 0.10
GAIN_KEPT = 0.80
SEEING = 0.80

_LONGER = {"high": (">", "low"), "max": (">=", "high")}


def with_targets(findings: Sequence[Finding]) -> list[Finding]:
    """Mean tokens must be ordered low < high <= max, and a model that has eyes must see."""
    values = {finding.key: finding.value for finding in findings}

    def aimed(finding: Finding) -> Finding:
        match finding.key.split("/"):
            case ["tokens", domain, effort] if effort in _LONGER:
                relation, less = _LONGER[effort]
                return aim(finding, relation, values[f"tokens/{domain}/{less}"])
            case ["vision", _, _, "seen"]:
                return aim(finding, ">=", SEEING)
        return finding

    return [aimed(finding) for finding in findings]


def sft_findings(marks: Sequence[Marks]) -> list[Finding]:
    replies = [p for m in marks for p in m.sampled["max"].parsed]
    findings = [aim(share("sft", "replies that parse", replies), ">=", PARSED)]
    for own in marks:
        sampled = aim(own.success("max").finding("sft"), ">=", SFT_SUCCESS[0])
        findings += [aim(sampled, "<=", SFT_SUCCESS[1]), own.greedy_success().finding("sft")]
    return _of_ancestors(findings)


def rl_findings(sft: Marks, specialists: Marks, budgets: Mapping[Effort, Values]) -> list[Finding]:
    """`budgets` holds each problem's limit. SFT is asked for the same effort as its rival."""
    domain, after, before = sft.domain, specialists.success("max"), sft.success("max")
    findings = [
        after.finding("rl"),
        specialists.greedy_success().finding("rl"),
        aim(gain("rl", f"{domain}: gain over SFT at max", after.top, before.top), ">=", RL_GAIN),
        *with_targets([specialists.tokens(effort).finding("rl") for effort in EFFORTS]),
    ]
    for effort in EFFORTS[:-1]:
        ours, theirs = (
            marks.sampled[effort].success * (marks.sampled[effort].spent <= budgets[effort])
            for marks in (specialists, sft)
        )
        name = f"{domain}: success within {effort}'s budget"
        gained = gain("rl", f"{name}, gain over SFT", ours, theirs)
        findings += [share("rl", name, ours), aim(gained, ">", 0)]
    return _of_ancestors(findings)


def gain_kept(
    sft: Sequence[Marks], specialists: Sequence[Marks], student: Sequence[Marks]
) -> Finding:
    """The student's mean gain over SFT as a share of the `max` specialists'."""
    before, teachers, after = (
        np.concatenate([m.sampled["max"].success / len(m.greedy.success) for m in marks])
        for marks in (sft, specialists, student)
    )
    name = "share of the max specialists' gain kept"
    kept = ratio("distill", name, after - before, teachers - before, percent=True)
    if (teachers - before).sum() <= 0:
        kept = Finding("distill", f"{name} (they gained nothing)", 0, kept.n, percent=True)
    return aim(kept, ">=", GAIN_KEPT)


def scores(subject: Subject, marks: Iterable[Marks]) -> list[Score]:
    return [
        Score(subject, m.domain, e, m.success(e).finding(subject), m.tokens(e).finding(subject))
        for m in marks
        for e in EFFORTS
    ]


def _of_ancestors(findings: Iterable[Finding]) -> list[Finding]:
    """No gate may mistake them for the release's own."""
    return [replace(finding, key="") for finding in findings]
