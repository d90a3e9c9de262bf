"""Gates, which decide whether a release is promoted, and targets, which only judge a recipe."""

import logging
import re
from collections.abc import Iterable, Sequence

from k3.config.evaluate import EvaluateSettings, Gate, TargetConfig
from k3.config.section import suggest
from k3.errors import UserError
from k3.eval.plan import BITS_PER_BYTE, EvalPlan, score_keys
from k3.eval.statistics import with_target
from k3.records.results import Finding, Verdict


def check_gates(
    settings: EvaluateSettings, text_domains: Iterable[str] = (), *, text: bool = True
) -> None:
    """Refuses a gate that no model could pass. `text` says whether there is a corpus to read."""
    keys = score_keys(EvalPlan.of(settings), text_domains)
    for index, gate in enumerate(settings.config.gates):
        place = f"evaluate.gates.{index}"
        if gate.score not in keys:
            advice = suggest(gate.score, keys)
            raise UserError(f"{place}.score: this recipe measures no `{gate.score}`; {advice}")
        if gate.score.startswith(BITS_PER_BYTE) and not text:
            raise UserError(f"{place}.score: this run has no base model and corpus to measure")
        for key, bound in (("at_least", gate.at_least), ("at_most", gate.at_most)):
            if keys[gate.score] and bound is not None and bound > 1:
                raise UserError(
                    f"{place}.{key}: {gate.score} is a share; write {bound:g}% as {bound / 100:g}"
                )
    # Only a warning: a `--set` that drops a stage should not have to rewrite the list of targets.
    for index, target in enumerate(settings.config.targets):
        for pattern in (target.score, *(b for b in target.bounds.values() if isinstance(b, str))):
            if not any(_match(pattern, key) for key in keys):
                logging.getLogger(__name__).warning(
                    "evaluate.targets.%d is left out, as this recipe measures no `%s`; %s",
                    *(index, pattern, suggest(pattern, keys)[:200]),
                )


def verdicts(gates: Iterable[Gate], findings: Iterable[Finding]) -> tuple[Verdict, ...]:
    """One for each bound. What was not measured, or is not a number, fails."""
    scores, found = {finding.key: finding for finding in findings}, []
    for gate in gates:
        finding = scores.get(gate.score)
        low = high = finding.value if finding else None
        if finding and gate.confident:
            low, high = finding.low, finding.high
        how = ", with 95% confidence" if gate.confident else ""
        if gate.at_least is not None:
            passed = low is not None and low >= gate.at_least
            found.append(Verdict(f"{gate.score} >= {gate.at_least:g}{how}", low, passed))
        if gate.at_most is not None:
            passed = high is not None and high <= gate.at_most
            found.append(Verdict(f"{gate.score} <= {gate.at_most:g}{how}", high, passed))
    return tuple(found)


def with_targets(findings: Sequence[Finding], targets: Sequence[TargetConfig]) -> list[Finding]:
    """Each finding with the bounds of every target that names it."""
    values, judged = {finding.key: finding.value for finding in findings}, []
    for finding in findings:
        own = finding
        for target in targets:
            if not (found := _match(target.score, finding.key)):
                continue
            for relation, bound in target.bounds.items():
                value = values.get(_filled(bound, found)) if isinstance(bound, str) else bound
                own = own if value is None else with_target(own, relation, value)
        judged.append(own)
    return judged


def _match(pattern: str, key: str) -> re.Match[str] | None:
    return re.fullmatch("([^/]*)".join(map(re.escape, pattern.split("*"))), key)


def _filled(pattern: str, found: re.Match[str]) -> str:
    parts = iter(found.groups())
    return re.sub(r"\*", lambda _: next(parts), pattern)
