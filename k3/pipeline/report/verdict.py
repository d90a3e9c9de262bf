"""A run in about fifteen lines: whether it succeeded, what each stage gained, what to try next."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, Self

from k3.pipeline.models import CONFIG
from k3.pipeline.progress import clock
from k3.pipeline.report.summary import RunSummary
from k3.records.results import Finding, Gain, Results

Tone = Literal["good", "warn", "bad", "plain"]

LEGEND = "Greedy, on held-out problems; in brackets, the 95% interval of the paired difference."
LONGEST_PROMPT = 100
TONES: dict[int, Tone] = {1: "good", 0: "plain", -1: "bad"}


@dataclass(frozen=True)
class Remark:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class StageLine:
    stage: str
    over: str
    """What it is set beside; empty if nothing."""
    remarks: list[Remark]


@dataclass(frozen=True)
class RunVerdict:
    headline: Remark
    stages: list[StageLine]
    misses: list[str]
    """The gates that failed, and then the targets."""
    warnings: list[str]
    advice: list[str]
    commands: list[str]

    @classmethod
    def of(cls, summary: RunSummary) -> Self:
        results = summary.results or Results()
        failed = [f"gate {v.gate}: {v.measured}" for v in results.verdicts if not v.passed]
        missed = [
            f"{f.stage}, {f.measure}: {f.number(f.value)}, not {f.target}"
            for f in results.findings
            if f.met is False
        ]
        outcomes = summary.run.outcomes.values()
        return cls(
            _headline(summary, results),
            list(_stage_lines(summary, results)),
            failed + missed,
            [f"{outcome.name}: {text}" for outcome in outcomes for text in outcome.warnings],
            list(_advice(summary, results)),
            list(_commands(summary, results)),
        )


def _headline(summary: RunSummary, results: Results) -> Remark:
    run = summary.run
    if run.seconds is None:
        where = f"; the last to begin was {', '.join(run.begun)}" if run.begun else ""
        done = f"{len(run.outcomes)} of {len(run.stages)} stages finished"
        return Remark(f"{run.name} has not finished: {done}{where}.", "warn")
    gates, targets = [v.passed for v in results.verdicts], [f.met for f in results.findings]
    targets = [met for met in targets if met is not None]
    overall = [gain for gain in results.gains if gain.stage == "release"]
    aims = [gain for gain in overall if not gain.lower_is_better]
    faults = []
    if not all(gates):
        faults.append(f"failed {gates.count(False)} of {len(gates)} gates, so it is not promoted")
    if not all(targets):
        faults.append(f"missed {targets.count(False)} of {len(targets)} targets")
    if worse := [gain for gain in aims if gain.direction < 0]:
        faults.append(f"is worse than {worse[0].over} at {', '.join(g.name for g in worse)}")
    elif aims and not (targets or any(gain.direction > 0 for gain in aims)):
        faults.append(f"shows no clear gain over {aims[0].over}")
    took = clock(run.seconds)
    if faults:
        tone: Tone = "bad" if worse or not all(gates) else "warn"
        return Remark(f"{run.name} finished in {took}, but {' and '.join(faults)}.", tone)
    merits = [f"passed {len(gates)} of {len(gates)} gates"] * bool(gates)
    merits += [f"met {len(targets)} of {len(targets)} targets"] * bool(targets)
    if merits or aims:
        said = " and ".join(merits) or f"is better than {aims[0].over}"
        return Remark(f"{run.name} succeeded in {took}: it {said}.", "good")
    return Remark(f"{run.name} finished in {took}.")


def _stage_lines(summary: RunSummary, results: Results) -> Iterator[StageLine]:
    found = {finding.key: finding for finding in results.findings}
    if bits := found.get("bits_per_byte"):
        xz = found.get("pretrain/xz")
        beside = f" (xz -9: {xz.value:.3g})" if xz else ""
        yield StageLine("pretrain", "", [Remark(f"{bits.value:.3g} bits per byte{beside}")])
    for stage in dict.fromkeys([*summary.run.outcomes, "release"]):
        own = [gain for gain in results.gains if gain.stage == stage]
        if _is_detail(summary, results, stage):
            continue
        if stage == "release":
            own = [gain for gain in own if not _is_told(gain, results)]
        if stage in ("quantize", "draft"):
            remarks = [*_deployment(stage, found), *(_remark(g) for g in own if g.direction)]
            yield from [StageLine(stage, "", remarks)] * bool(remarks)
        elif own:
            for over, gains in groupby(sorted(own, key=lambda g: g.control), lambda g: g.over):
                remarks = [_remark(gain, _asides(gain, found)) for gain in gains]
                yield StageLine(stage, over, remarks)
        elif remarks := list(_without_gains(summary, results, stage)):
            yield StageLine(stage, "", remarks)


def _is_detail(summary: RunSummary, results: Results, stage: str) -> bool:
    """A control stands beside its stage, and a specialist for brief replies only in the report."""
    domain, _, effort = stage.rpartition("-")
    higher = {"low": ("high", "max"), "high": ("max",)}.get(effort, ())
    is_control = any(gain.control and gain.over == stage for gain in results.gains)
    is_brief = any(f"{domain}-{other}" in summary.run.outcomes for other in higher)
    return is_control or is_brief or stage.startswith("pretrain-")


def _is_told(overall: Gain, results: Results) -> bool:
    """Whether one stage made all of this gain, so that its line gives it already."""
    same = (g for g in results.gains if (g.over, g.name) == (overall.over, overall.name))
    last = [g for g in same if g.stage != "release" and not g.control][-1:]
    return any(g.after.value == overall.after.value for g in last)


def _remark(gain: Gain, asides: Sequence[str] = ()) -> Remark:
    before, after, change = gain.before, gain.after, gain.difference
    if after.percent:
        ends = f"{before.value:.0%} -> {after.value:.0%}"
    else:
        ends = f"{before.value:.3g} -> {after.value:.3g}"
    notes = ", ".join([_change(change, points=after.percent), *asides])
    return Remark(f"{gain.name} {ends} ({notes})", TONES[gain.direction])


def _change(change: Finding, *, points: bool) -> str:
    """`+12 [5, 19]`: in points where the two ends are shares."""

    def number(value: float, sign: str = "") -> str:
        if change.percent:
            return f"{round(100 * value):{sign}}" if points else f"{value:{sign}.1%}"
        return f"{value:{sign}.3g}"

    if not change.n:
        return "not scored"
    if change.low is None or change.high is None:
        return number(change.value, "+")
    return f"{number(change.value, '+')} [{number(change.low)}, {number(change.high)}]"


def _asides(gain: Gain, found: dict[str, Finding]) -> list[str]:
    asides = []
    prefix = f"{gain.stage}/gain/success/{gain.name}/"
    for key, sampled in () if gain.control else found.items():
        if key.startswith(prefix) and not key.endswith("/greedy"):
            asides.append(f"sampled {_change(sampled, points=sampled.percent)}")
    # A share of a gain that may be noise would be noise itself.
    kept = found.get(f"{gain.stage}/kept/{gain.name}")
    if kept and kept.low is not None and gain.direction > 0 and not gain.control:
        asides.append(f"keeps {kept.value:.0%}")
    return asides


def _deployment(stage: str, found: dict[str, Finding]) -> Iterator[Remark]:
    if stage == "draft" and (speed := found.get("draft/tokens_per_pass")):
        yield Remark(f"{speed.value:.2f} tokens a pass")
    if stage == "quantize" and (kl := found.get("quantize/kl")):
        plain = found.get("quantize/kl_rounded")
        beside = f" (plain rounding: {plain.value:.3g})" if plain else ""
        yield Remark(f"KL {kl.value:.3g} nats a token{beside}")
    elif stage == "quantize" and (lost := found.get("quantize/loss")):
        yield Remark(f"loss {lost.value:+.3g} nats a token")


def _without_gains(summary: RunSummary, results: Results, stage: str) -> Iterator[Remark]:
    """A stage with nothing to be set beside gives its scores, or else its own validation."""
    if scores := [f for f in results.findings if f.key.startswith(f"{stage}/success/")]:
        for own in (f for f in scores if f.key.endswith("/greedy")):
            yield Remark(f"{own.key.split('/')[2]} {own.number(own.value)}")
        return
    # Results that were stored before they held gains have them among their findings.
    label, _, domain = stage.removesuffix("-max").partition("-")
    for own in results.findings if not results.gains else ():
        is_gain = own.measure.startswith((f"{domain}: gain over", "share of the max"))
        if own.stage == label and is_gain:
            yield Remark(f"{own.measure} {own.number(own.value)}")
    curves = summary.curves.get(stage, {})
    for metric in ("validation_loss", "validation_accuracy", "validation_reward"):
        if (kept := summary.metric(stage, metric)) is not None:
            first = next((p.mean for p in curves.get(metric, ())[:1] if p.step == 0), None)
            ends = " -> ".join(f"{value:.3g}" for value in (first, kept) if value is not None)
            yield Remark(f"{metric.replace('_', ' ')} {ends}")


def _advice(summary: RunSummary, results: Results) -> Iterator[str]:
    if summary.run.seconds is None and summary.run.recipe:
        yield "If it has stopped, the same command goes on from where it was."
    overall = [gain for gain in results.gains if gain.stage == "release"]
    for gain in (gain for gain in overall if gain.lower_is_better and gain.direction < 0):
        if gain.name == "repeats":
            yield "More replies repeat the request: read some, and give such a reply no reward."
        elif gain.name == "text loss" and gain.difference.value > 0.05:
            yield "It got worse at ordinary text: lower the learning rate, or use more `replay`."
    trained = (g for g in results.gains if g.stage.startswith("rl-") and not g.control)
    unclear = [
        g.stage for g in trained if not (g.direction or _is_detail(summary, results, g.stage))
    ]
    if unclear and not any(finding.target for finding in results.findings):
        yield (
            f"No clear gain from {', '.join(unclear)}: "
            "raise rl.steps, or evaluate.problems for a narrower interval."
        )


def _commands(summary: RunSummary, results: Results) -> Iterator[str]:
    """They name stages, and so work while this is the latest run."""
    controls = {gain.over for gain in results.gains if gain.control} | {"reward-model"}
    models = [n for n, m in summary.manifests.items() if CONFIG in m.files and n not in controls]
    if not models:
        return
    conversations = (t.turns for t in results.transcripts if len(t.turns) == 2)
    asked = (turns[0].text for turns in conversations if "[picture]" not in turns[0].text)
    prompt = next((p for p in asked if len(p) <= LONGEST_PROMPT and p.isprintable()), None)
    yield f"k3 chat {models[-1]}" + (f" --prompt={shlex.quote(prompt)}" if prompt else "")
    if origin := next((name for name in ("base", "sft") if name in models[:-1]), None):
        yield f"k3 eval {models[-1]} --against {origin}"
    yield f"k3 export {models[-1]} my-model"
