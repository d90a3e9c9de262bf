"""Problems whose answers come from an exact computation that is no model of how to think."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import cache
from random import Random

from k3.envs.mathematics.school import Posed, latex

Pair = tuple[int, int]


def power_sum(rng: Random) -> Posed:
    a, b, c, power = (*(rng.randint(2, 9) for _ in range(3)), rng.randint(6, 9))
    sums = [3, a, a * a + 2 * b]
    while len(sums) <= power:
        sums.append(a * sums[-1] + b * sums[-2] + c * sums[-3])
    roots = f"Let $r$, $s$ and $t$ be the complex roots of $x^3-{a}x^2-{b}x-{c}$."
    return f"{roots} Find $r^{power}+s^{power}+t^{power}$.", str(sums[power]), []


def blocked_paths(rng: Random) -> Posed:
    width, height = rng.randint(7, 10), rng.randint(7, 10)
    blocked = sorted(rng.sample(list(itertools.product(range(1, width), range(1, height))), 4))
    ways = Counter({(0, 0): 1})
    for x, y in itertools.product(range(width + 1), range(height + 1)):
        if (x, y) not in blocked:
            ways[x, y] += ways[x - 1, y] + ways[x, y - 1]
    question = (
        f"How many paths from (0, 0) to ({width}, {height}), in unit steps right or up, "
        f"avoid all of {_listed(blocked)}?"
    )
    return question, str(ways[width, height]), []


def expected_tosses(pattern: str, heads: Fraction) -> Fraction:
    """Conway's sum over the prefixes that are also suffixes."""
    borders = (pattern[:n] for n in range(1, len(pattern) + 1) if pattern.endswith(pattern[:n]))
    chances = (heads ** b.count("H") * (1 - heads) ** b.count("T") for b in borders)
    return sum((1 / chance for chance in chances), Fraction())


def waiting(rng: Random) -> Posed:
    start = "".join(rng.choices("HT", k=rng.randint(2, 5)))
    pattern, heads = (
        (start * 4)[: rng.randint(6, 9)],
        Fraction(rng.randint(1, 4), rng.randint(5, 7)),
    )
    question = (
        f"A coin shows H with probability ${latex(heads)}$, and otherwise T. What is the expected "
        f"number of tosses until {pattern} has first appeared in a row?"
    )
    return question, latex(expected_tosses(pattern, heads)), []


def subsets(rng: Random) -> Posed:
    last, size, modulus = rng.randint(17, 34), rng.randint(4, 7), rng.randint(4, 9)
    ways = Counter({(0, 0): 1})
    for number in range(1, last + 1):
        ways += Counter({(k + 1, (s + number) % modulus): n for (k, s), n in ways.items()})
    question = (
        f"How many subsets of {{1, 2, ..., {last}}} have {size} elements "
        f"and a sum that is a multiple of {modulus}?"
    )
    return question, str(ways[size, 0]), []


def count_trees(vertices: int, edges: Collection[Pair]) -> int:
    """Kirchhoff's determinant, for a connected graph on 1 to `vertices`."""
    rows = [[Fraction()] * vertices for _ in range(vertices)]
    for edge in edges:
        for a, b in itertools.product(edge, edge):
            rows[a - 1][b - 1] += 1 if a == b else -1
    for pivot, below in itertools.combinations(range(vertices - 1), 2):
        factor = rows[below][pivot] / rows[pivot][pivot]
        rows[below] = [x - factor * y for x, y in zip(rows[below], rows[pivot], strict=True)]
    return int(math.prod(rows[i][i] for i in range(vertices - 1)))


def spanning_trees(rng: Random) -> Posed:
    size = rng.randint(8, 10)
    edges = {(rng.randrange(1, vertex), vertex) for vertex in range(2, size + 1)}
    edges |= set(rng.sample(list(itertools.combinations(range(1, size + 1), 2)), size + 2))
    graph = f"A graph on the vertices 1 to {size} has the edges {_listed(sorted(edges))}."
    return f"{graph} How many spanning trees does it have?", str(count_trees(size, edges)), []


def count_tilings(cells: frozenset[Pair]) -> int:
    @cache
    def ways(left: frozenset[Pair]) -> int:
        if not left:
            return 1
        row, column = first = min(left)
        return sum(
            ways(left - {first, c}) for c in ((row + 1, column), (row, column + 1)) if c in left
        )

    return ways(cells)


def dominoes(rng: Random) -> Posed:
    while True:
        rows, columns = rng.randint(6, 8), rng.choice((4, 6))
        board = list(itertools.product(range(1, rows + 1), range(1, columns + 1)))
        holes = sorted(rng.sample(board, 4))
        if sum(sum(hole) % 2 for hole in holes) == 2:
            count = count_tilings(frozenset(board) - set(holes))
            if count > 20:
                question = (
                    f"From a board of {rows} rows and {columns} columns, numbered from 1, "
                    f"the cells (row, column) {_listed(holes)} are removed. "
                    "In how many ways can dominoes tile the rest?"
                )
                return question, str(count), []


def count_bracelets(counts: Sequence[int]) -> int:
    """Burnside's lemma over the dihedral group."""
    size = sum(counts)

    @cache
    def fixed(cycles: tuple[int, ...], left: tuple[int, ...]) -> int:
        if not cycles:
            return 1
        fewer = ((*left[:i], n - cycles[0], *left[i + 1 :]) for i, n in enumerate(left))
        return sum(fixed(cycles[1:], rest) for rest in fewer if min(rest) >= 0)

    turns = [(size // math.gcd(size, k),) * math.gcd(size, k) for k in range(size)]
    on_axis = [1 if size % 2 else 2 * (k % 2) for k in range(size)]
    flips = [(1,) * n + (2,) * ((size - n) // 2) for n in on_axis]
    return sum(fixed(cycles, tuple(counts)) for cycles in turns + flips) // (2 * size)


def bracelets(rng: Random) -> Posed:
    counts = [rng.choice((2, 3, 4, 4, 6, 6, 8)) for _ in range(4)]
    question = (
        "A bracelet has {} red, {} green, {} blue and {} white beads. How many are there, if those "
        "that differ by a rotation or a reflection count as one?"
    )
    return question.format(*counts), str(count_bracelets(counts)), []


def _listed(pairs: Sequence[Pair]) -> str:
    return ", ".join(map(str, pairs))
