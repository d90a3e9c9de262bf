"""Generated problems, from word sums to competition counting."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import cache
from random import Random

from k3.envs.world import FIRST_NAMES

# Problems with worked solutions. Each function draws a question, its answer and the steps.

Posed = tuple[str, str, list[str]]


def latex(number: Fraction | int) -> str:
    if number.denominator == 1:
        return str(number)
    return f"{'-' * (number < 0)}\\frac{{{abs(number.numerator)}}}{{{number.denominator}}}"


def root(square: Fraction | int) -> str:
    """The simplest form of a square root."""
    inside, outside = square.numerator * square.denominator, Fraction(1, square.denominator)
    for factor in range(2, 200):
        while inside % factor**2 == 0:
            inside, outside = inside // factor**2, outside * factor
    if inside == 1:
        return latex(outside)
    return f"{'' if outside == 1 else latex(outside)}\\sqrt{{{inside}}}"


def stock(rng: Random) -> Posed:
    name, things = rng.choice(FIRST_NAMES), rng.choice(("stamps", "marbles", "apples", "tickets"))
    count = rng.randint(20, 90)
    story, steps = [f"{name} has {count} {things}."], []
    for _ in range(rng.randint(3, 5)):
        a, b = rng.randint(2, 9), rng.randint(3, 12)
        events = [(f"buys {a} packs of {b}", f"+{a}*{b}", count + a * b)]
        if count > a * b:
            events.append((f"gives {b} to each of {a} friends", f"-{a}*{b}", count - a * b))
        if count % a == 0:
            events += [(f"sells 1/{a} of them", f"-{count}/{a}", count - count // a)] * 3
        event, term, after = rng.choice(events)
        story.append(f"Then {name} {event}.")
        steps.append(f"{count}{term}={after}.")
        count = after
    return f"{' '.join(story)} How many {things} does {name} have now?", str(count), steps


def wages(rng: Random) -> Posed:
    name, rate, extra = rng.choice(FIRST_NAMES), 10 * rng.randint(1, 4), rng.randint(2, 15)
    bonus, weeks, rent = rng.choice((20, 30, 50)), rng.randint(2, 9), rng.randint(90, 350)
    higher = rate * (100 + bonus) // 100
    week = 40 * rate + extra * higher
    question = (
        f"{name} earns {rate} euros an hour, and {bonus}% more for each hour beyond 40 in a week. "
        f"{name} works {40 + extra} hours a week, and spends {rent} euros a week. "
        f"How many euros are left after {weeks} weeks?"
    )
    steps = [
        f"Overtime pays {rate}*{100 + bonus}/100={higher}.",
        f"A week pays 40*{rate}+{extra}*{higher}={week}.",
        f"({week}-{rent})*{weeks}={(week - rent) * weeks}.",
    ]
    return question, str((week - rent) * weeks), steps


def system(rng: Random) -> Posed:
    a, b, c, d, e, f = (rng.randint(2, 19) for _ in range(6))
    determinant = a * d + b * c
    x, y = Fraction(e * d + b * f, determinant), Fraction(e * c - a * f, determinant)
    steps = [
        f"Eliminating y gives {determinant}x={e * d + b * f}, so x={x}.",
        f"Eliminating x gives {determinant}y={e * c - a * f}, so y={y}.",
        f"x+y={x + y}.",
    ]
    return f"If ${a}x+{b}y={e}$ and ${c}x-{d}y={f}$, what is $x+y$?", latex(x + y), steps


def vieta(rng: Random) -> Posed:
    a, b, c = rng.randint(2, 9), rng.randint(2, 25), rng.randint(1, 25)
    total, product = Fraction(b, a), Fraction(-c, a)
    answer = (total**2 - 2 * product) / product
    steps = [
        f"r+s={total} and rs={product}.",
        f"r^2+s^2=(r+s)^2-2rs={total**2 - 2 * product}.",
        f"r/s+s/r=(r^2+s^2)/(rs)={answer}.",
    ]
    question = f"Let $r$ and $s$ be the roots of ${a}x^2-{b}x-{c}$. Find $r/s+s/r$."
    return question, latex(answer), steps


def median(rng: Random) -> Posed:
    b, c = rng.randint(4, 30), rng.randint(4, 30)
    a = rng.randint(abs(b - c) + 1, b + c - 1)
    square = Fraction(2 * b * b + 2 * c * c - a * a, 4)
    steps = [f"Its square is (2*{b}^2+2*{c}^2-{a}^2)/4={square}.", f"It is {root(square)}."]
    question = f"In a triangle, $BC={a}$, $CA={b}$ and $AB={c}$. How long is the median from $A$?"
    return question, root(square), steps


def remainders(rng: Random) -> Posed:
    moduli = rng.sample((7, 8, 9, 11, 13, 17, 19, 23, 25), 3)
    number = rng.randrange(1, math.prod(moduli))
    steps = [
        f"With {modulus}, the number is {number % period} modulo {period}."
        for count, modulus in enumerate(moduli, 1)
        if (period := math.prod(moduli[:count]))
    ]
    clues = ", ".join(f"{number % modulus} when divided by {modulus}" for modulus in moduli)
    return f"Find the least positive integer that leaves {clues}.", str(number), steps


def tower(rng: Random) -> Posed:
    prime = rng.choice((37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97))
    a, b, c = rng.randint(2, 30), rng.randint(2, 20), rng.randint(20, 2000)
    exponent = pow(b, c, prime - 1)
    steps = [
        f"By Fermat's little theorem, only the exponent modulo {prime - 1} matters.",
        f"{b}^{c} is {exponent} modulo {prime - 1}.",
        f"{a}^{exponent} is {pow(a, exponent, prime)} modulo {prime}.",
    ]
    question = f"What is the remainder when ${a}^{{{b}^{{{c}}}}}$ is divided by {prime}?"
    return question, str(pow(a, exponent, prime)), steps


def sieve(rng: Random) -> Posed:
    limit, (a, b, c) = rng.randint(1000, 9999), sorted(rng.sample(range(4, 22), 3))
    singles = sum(limit // n for n in (a, b, c))
    pairs = sum(limit // math.lcm(*pair) for pair in ((a, b), (a, c), (b, c)))
    triple = limit // math.lcm(a, b, c)
    answer = singles - 2 * pairs + 3 * triple
    steps = [
        f"Multiples of each add up to {singles}, of each pair to {pairs}, of all to {triple}.",
        f"{singles}-2*{pairs}+3*{triple}={answer}.",
    ]
    question = f"How many of 1, 2, ..., {limit} are multiples of exactly one of {a}, {b} and {c}?"
    return question, str(answer), steps


# Problems whose answers come from an exact computation that is no model of how to think.

IntPair = tuple[int, int]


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


def count_trees(vertices: int, edges: Collection[IntPair]) -> int:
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


def count_tilings(cells: frozenset[IntPair]) -> int:
    @cache
    def ways(left: frozenset[IntPair]) -> int:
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


def _listed(pairs: Sequence[IntPair]) -> str:
    return ", ".join(map(str, pairs))
