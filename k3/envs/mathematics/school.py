"""Problems with worked solutions. Each function draws a question, its answer and the steps."""

import math
from fractions import Fraction
from random import Random

from k3.envs.names import FIRST_NAMES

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
