"""How much a draft gains, measured by really decoding with it."""

from collections.abc import Sequence

from k3.eval.exam import Exam, Examinee
from k3.eval.intervals import aim, ratio, share
from k3.records.finding import Finding
from k3.records.trajectory import Trajectory
from k3.rl.rollout import Player

TOKENS_A_PASS = 2.0


def _play(exams: Sequence[Exam], player: Player, temperature: float) -> list[Trajectory]:
    return [t for exam in exams for t in exam.sit(player, "max", temperature).trajectories]


def _speed(name: str, exams: Sequence[Exam], player: Player) -> Finding:
    played = _play(exams, player, 1.0)
    return ratio("draft", name, [sum(t.sampled) for t in played], [t.passes for t in played])


def draft_findings(
    exams: Sequence[Exam], drafted: Examinee, untuned: Examinee | None, depth: int
) -> list[Finding]:
    speed = aim(_speed("tokens a target pass", exams, drafted.player(depth)), ">=", TOKENS_A_PASS)
    findings = [speed]
    if untuned and untuned.model.mtp:
        before = _speed("tokens a target pass, untuned MTP layer", exams, untuned.player(depth))
        findings = [aim(speed, ">", before.value), before]
    plain, speculative = (_play(exams, drafted.player(tokens), 0) for tokens in (0, depth))
    same = [a.tokens == b.tokens for a, b in zip(plain, speculative, strict=True)]
    return [*findings, aim(share("draft", "greedy output unchanged by it", same), ">=", 1)]
