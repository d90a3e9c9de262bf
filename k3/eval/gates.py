"""What a release must reach in order to be promoted."""

from collections.abc import Iterable

from k3.config.evaluate import Gate
from k3.config.load import suggest
from k3.config.recipe import Recipe
from k3.errors import UserError
from k3.eval.keys import BITS_PER_BYTE, score_keys
from k3.records.results import Finding, Verdict


def check_gates(recipe: Recipe, *, text: bool = True) -> None:
    """Refuses a gate that no model could pass. `text` says whether there is a corpus to read."""
    keys = score_keys(recipe)
    for index, gate in enumerate(recipe.evaluate.gates):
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
