"""MoonEP's plan: which rank computes which token-expert pairs, so that all compute as many."""

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]


def plan(loads: Counts, ranks: int) -> Counts:
    """loads: [experts], of all ranks' tokens -> [ranks, experts]: the pairs that each computes.

    Rank r is home to the r-th run of E/R experts. An underloaded rank is filled completely from one
    overloaded rank, which may be underloaded after that; so it borrows at most E/R experts. If the
    pairs do not divide evenly, the first ranks get one more.
    """
    own = len(loads) // ranks
    homes = np.arange(len(loads)) // own
    work = np.where(homes == np.arange(ranks)[:, None], loads, 0)
    even, spare = divmod(int(loads.sum()), ranks)
    excess = work.sum(1) - even - (np.arange(ranks) < spare)
    while excess.any():
        borrower, lender = excess.argmin(), excess.argmax()
        wanted = -excess[borrower]
        # The busiest experts first, since each one that is borrowed costs its weights in traffic.
        experts = lender * own + np.argsort(-work[lender, homes == lender], kind="stable")
        taken = np.diff(np.minimum(work[lender, experts].cumsum(), wanted), prepend=0)
        work[lender, experts] -= taken
        work[borrower, experts] += taken
        excess[lender] -= wanted
        excess[borrower] = 0
    return work


def transfers(counts: Counts, work: Counts, rank: int) -> tuple[Counts, Counts]:
    """The pairs that `rank` sends to each rank, and those that it receives from each.

    counts: the pairs that each rank's tokens make; work: the plan. All four are [ranks, experts].
    An expert's pairs stand in line by their rank, and the ranks take theirs from the front.
    """

    def overlap(mine: Counts, theirs: Counts) -> Counts:
        end, ends = mine.cumsum(0)[rank], theirs.cumsum(0)
        shared: Counts = np.minimum(end, ends) - np.maximum(end - mine[rank], ends - theirs)
        return shared.clip(min=0)

    return overlap(counts, work), overlap(work, counts)
