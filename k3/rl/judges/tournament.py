"""Ranks each group's outputs by comparing them in pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from k3.envs import Work
from k3.rl.judges.judge import Judge


@dataclass(frozen=True)
class Contest:
    entries: Sequence[Work | None]
    """None for an episode that ended without an output. It loses its comparisons."""
    longest: float | None = None
    """An output of more characters loses its comparisons."""

    def fit(self, place: int) -> Work | None:
        work = self.entries[place]
        return work if work and (self.longest is None or len(work.text) <= self.longest) else None


def pairings(count: int, opponents: int | None) -> list[tuple[int, int]]:
    """Each meets the next ones round a ring, so that all have equally many matches."""
    reach = range(1, min(opponents or count, count // 2) + 1)
    ring = ((first, (first + gap) % count) for gap in reach for first in range(count))
    return sorted({(min(pair), max(pair)) for pair in ring})


def tournaments(
    judge: Judge, contests: Sequence[Contest], opponents: int | None = None
) -> list[list[float | None]]:
    """Each entry's share of wins; a tie is half a win. None if the judge failed on all its pairs.

    A pair is shown in both orders, so a judge that favours a position makes a tie.
    """
    results: list[list[list[float]]] = [[[] for _ in contest.entries] for contest in contests]
    heard: list[tuple[int, int, int]] = []
    cases: list[tuple[Work, Work]] = []
    for index, contest in enumerate(contests):
        for i, j in pairings(len(contest.entries), opponents):
            a, b = contest.fit(i), contest.fit(j)
            if a and b and a != b:
                heard.append((index, i, j))
                cases += [(a, b), (b, a)]
            else:
                results[index][i].append(_forfeit(a, b))
                results[index][j].append(_forfeit(b, a))

    verdicts = iter(judge.marks(cases))
    decided: set[tuple[int, int]] = set()
    for index, i, j in heard:
        forward, backward = islice(verdicts, 2)
        if forward and backward:
            won = fmean([_win(forward[0], forward[1]), _win(backward[1], backward[0])])
            results[index][i].append(won)
            results[index][j].append(1 - won)
            decided |= {(index, i), (index, j)}

    # What is left to such an entry is its walkovers, which would turn the failure into a reward.
    unheard = {(index, place) for index, *pair in heard for place in pair} - decided
    return [
        [
            fmean(own) if own and (index, place) not in unheard else None
            for place, own in enumerate(r)
        ]
        for index, r in enumerate(results)
    ]


def _forfeit(own: Work | None, other: Work | None) -> float:
    """The result of a match that needs no judge: one is unfit, or both are the same."""
    return 0.0 if own is None else 1.0 if other is None else 0.5


def _win(own: float, other: float) -> float:
    return 0.5 if own == other else float(own > other)
