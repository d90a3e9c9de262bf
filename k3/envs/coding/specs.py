"""Seeded specifications of functions, each with a solution, hidden calls and faults."""

import io
import textwrap
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from random import Random

from k3.envs.coding.caller import call_all

# A function to write or to repair.


@dataclass(frozen=True)
class Spec:
    name: str
    statement: str
    modules: dict[str, str]
    """The solution. A module uses only those before it, and the last defines the function.

    Every loop runs over a finite sequence or uses up its input, so that it still ends when one
    token is changed.
    """
    shown: tuple[str, ...]
    """Calls, as Python."""
    quick: tuple[str, ...]
    """Hidden calls."""
    large: tuple[str, ...] = ()
    """Hidden calls that only an efficient solution finishes."""

    @property
    def solution(self) -> str:
        return "\n\n".join(self.modules.values())

    @property
    def hidden(self) -> tuple[str, ...]:
        return self.quick + self.large

    @cached_property
    def expected(self) -> tuple[str, ...]:
        return tuple(call_all(self.solution, self.hidden))

    @cached_property
    def examples(self) -> dict[str, str]:
        return dict(zip(self.shown, call_all(self.solution, self.shown), strict=True))


# Breaks a solution, one token at a time, in ways that its hidden calls show.

_PAIRS = [("<", "<="), (">", ">="), ("==", "!="), ("+", "-"), ("+=", "-=")]
_PAIRS += [("and", "or"), ("min", "max"), ("all", "any"), ("//", "%")]
SWAPS = dict(_PAIRS) | {new: old for old, new in _PAIRS}


@dataclass(frozen=True)
class Fault:
    module: str
    right: str
    wrong: str
    """A whole line, which occurs once in the module."""


def mutations(module: str, source: str) -> Iterator[Fault]:
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.NUMBER:
            changes = [str(int(token.string) + change) for change in (-1, 1)]
        else:
            changes = [SWAPS[token.string]] if token.string in SWAPS else []
        for new in changes:
            line = token.line
            wrong = line[: token.start[1]] + new + line[token.end[1] :]
            if source.count(line) == 1 and wrong not in source:
                yield Fault(module, line, wrong)


def broken(spec: Spec, faults: list[Fault]) -> dict[str, str]:
    modules = dict(spec.modules)
    for fault in faults:
        modules[fault.module] = modules[fault.module].replace(fault.right, fault.wrong)
    return modules


def symptoms(spec: Spec, faults: list[Fault]) -> dict[str, str]:
    """The hidden calls that go wrong, with what they should give."""
    found = call_all("\n\n".join(broken(spec, faults).values()), spec.quick)
    cases = zip(spec.quick, found, spec.expected, strict=False)
    return {call: right for call, outcome, right in cases if outcome != right}


def inject(spec: Spec, count: int, rng: Random) -> list[Fault]:
    """At most `count`, in different modules. Each alone fails two hidden calls, and passes some."""
    candidates = [fault for item in spec.modules.items() for fault in mutations(*item)]
    rng.shuffle(candidates)
    faults: list[Fault] = []
    for fault in candidates:
        if len(faults) < count and all(fault.module != other.module for other in faults):
            trials = [[fault], [*faults, fault]] if faults else [[fault]]
            if all(2 <= len(symptoms(spec, trial)) < len(spec.quick) for trial in trials):
                faults.append(fault)
    return faults


# An interpreter for a language of expressions whose grammar is drawn, so no known one fits.

SYMBOLS = "@#$&|^~?%!+*/:;="
MEANINGS = {
    "the sum": "a + b",
    "a minus b": "a - b",
    "b minus twice a": "b - 2 * a",
    "the product": "a * b",
    "a divided by b, rounded down": "a // b",
    "a divided by b, rounded towards zero": "abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)",
    "the remainder of a by b, from 0 to |b| - 1": "a % abs(b)",
    "the smaller of a and b + 1": "min(a, b + 1)",
    "the distance between a and b": "abs(a - b)",
    "the mean, rounded up": "(a + b + 1) // 2",
}
PREFIXES = {"minus a": "-a", "a squared": "a * a", "1 minus a": "1 - a"}
GROUPINGS = {
    "left": "they group from the left",
    "right": "they group from the right",
    "none": "two of them cannot be chained without brackets",
}

_TOKENS = '''\
import re

SYMBOLS = {symbols!r}


def tokenize(text):
    """Numbers as integers, and symbols as strings."""
    tokens = []
    for word in re.findall(r"[0-9]+|[^ ]", text):
        if word in SYMBOLS:
            tokens.append(word)
        elif all(digit in "0123456789"[:{base}] for digit in word):
            tokens.append(int(word, {base}))
        else:
            raise SyntaxError(word)
    return tokens
'''
_OPERATORS = """\
# symbol: (level, grouping, function)
BINARY = {{
{table}}}


def prefix(a):
    return {prefix}


def wrap(value):
    half = {half}
    return (value + half) % (2 * half) - half
"""
_PARSER = '''\
def parse(tokens):
    """A tree: a number, or a tuple of a symbol and its operands."""
    rest = tokens[::-1]
    tree = expression(rest, 1)
    if rest:
        raise SyntaxError(rest[-1])
    return tree


def expression(rest, level):
    if level > {levels}:
        return operand(rest)
    tree = expression(rest, level + 1)
    while rest and rest[-1] in BINARY and BINARY[rest[-1]][0] == level:
        symbol = rest.pop()
        grouping = BINARY[symbol][1]
        right = expression(rest, level if grouping == "right" else level + 1)
        tree = (symbol, tree, right)
        if grouping == "none":
            break
    return tree


def operand(rest):
    if not rest:
        raise SyntaxError("the end")
    token = rest.pop()
    if isinstance(token, int):
        return token
    if token == {prefix!r}:
        return (token, operand(rest))
    if token != {opening!r}:
        raise SyntaxError(token)
    tree = expression(rest, 1)
    if not rest or rest.pop() != {closing!r}:
        raise SyntaxError("an open bracket")
    return tree
'''
_EVALUATION = """\
def value_of(tree):
    if isinstance(tree, int):
        return wrap(tree)
    operands = [value_of(branch) for branch in tree[1:]]
    function = prefix if len(operands) == 1 else BINARY[tree[0]][2]
    return wrap(function(*operands))


def evaluate(text):
    try:
        return value_of(parse(tokenize(text)))
    except SyntaxError:
        return "syntax"
    except ZeroDivisionError:
        return "zero"
"""


@dataclass(frozen=True)
class Grammar:
    levels: list[tuple[str, dict[str, str]]]
    """From the loosest: how its operators group, and each one's meaning by its symbol."""
    prefix: tuple[str, str]
    brackets: str
    base: int
    bits: int

    @property
    def binary(self) -> str:
        return "".join(symbol for _, meanings in self.levels for symbol in meanings)

    def statement(self) -> str:
        half = 2 ** (self.bits - 1)
        rules = [
            f"A number is a run of digits, read in base {self.base}. Spaces may stand between "
            "tokens.",
            f"`{self.brackets[0]}` and `{self.brackets[1]}` are the brackets.",
            f"The prefix `{self.prefix[0]} a` is {self.prefix[1]}. It binds tighter than all else, "
            "and may be repeated.",
        ]
        for number, (grouping, meanings) in enumerate(self.levels, 1):
            listed = "; ".join(f"`a {symbol} b` is {text}" for symbol, text in meanings.items())
            rules.append(f"Level {number}: {listed}. At this level {GROUPINGS[grouping]}.")
        rules += [
            "A higher level binds tighter.",
            f"Every number, and the result of every operation, wraps round into {-half} to "
            f"{half - 1}, as in {self.bits}-bit two's complement.",
            'For any other text it returns "syntax". For a well-formed one in which a divisor is '
            '0 it returns "zero".',
        ]
        head = "`evaluate(text)` returns the integer value of an expression in this language.\n"
        return head + "".join(f"\n- {rule}" for rule in rules)

    def modules(self) -> dict[str, str]:
        table = "".join(
            f"    {symbol!r}: ({number}, {grouping!r}, lambda a, b: {MEANINGS[text]}),\n"
            for number, (grouping, meanings) in enumerate(self.levels, 1)
            for symbol, text in meanings.items()
        )
        (symbol, meaning), half = self.prefix, 2 ** (self.bits - 1)
        opening, closing = self.brackets[0], self.brackets[1]
        return {
            "tokens": _TOKENS.format(symbols=self.binary + symbol + self.brackets, base=self.base),
            "operators": _OPERATORS.format(table=table, prefix=PREFIXES[meaning], half=half),
            "parser": _PARSER.format(
                levels=len(self.levels), prefix=symbol, opening=opening, closing=closing
            ),
            "evaluation": _EVALUATION,
        }

    def text(self, rng: Random, operators: int) -> str:
        if not operators:
            digits = rng.choices("0123456789"[: self.base], k=rng.choice((1, 2, 2, 3)))
            return self.prefix[0] * rng.choice((0, 0, 0, 0, 1, 2)) + "".join(digits)
        left = rng.randrange(operators)
        parts = self.text(rng, left), rng.choice(self.binary), self.text(rng, operators - 1 - left)
        text = rng.choice(("", " ")).join(parts)
        return text.join(self.brackets) if rng.random() < 0.35 else text


def calculator(rng: Random) -> Spec:
    symbols, meanings = rng.sample(SYMBOLS, 7), rng.sample(list(MEANINGS), 6)
    groupings = rng.sample(["left", "right", rng.choice(list(GROUPINGS))], 3)
    grammar = Grammar(
        levels=[
            (grouping, dict(zip(symbols[start:6:3], meanings[start::3], strict=True)))
            for start, grouping in enumerate(groupings)
        ],
        prefix=(symbols[6], rng.choice(list(PREFIXES))),
        brackets=rng.choice(("()", "[]", "<>", "{}")),
        base=rng.randint(7, 10),
        bits=rng.randint(8, 12),
    )

    def damaged(text: str) -> str:
        at = rng.randrange(len(text))
        return text[:at] + rng.choice(["", " ", "9", "x", *grammar.brackets]) + text[at + 1 :]

    texts = ["", grammar.brackets, "1 2", *(f"5{symbol}0" for symbol in grammar.binary)]
    texts += [f"61{first}13{second}4" for first in grammar.binary for second in grammar.binary]
    texts += [grammar.text(rng, 1 + count % 8) for count in range(40)]
    texts += [damaged(grammar.text(rng, 3)) for _ in range(16)]
    shown = tuple(f"evaluate({grammar.text(rng, count)!r})" for count in (1, 2, 3))
    hidden = tuple(f"evaluate({text!r})" for text in texts)
    return Spec("evaluate", grammar.statement(), grammar.modules(), shown, hidden)


# A list of integers goes through a series of steps.

# A step's sentence and its body. `k` is from 2 to 4, `low` from -9 to -1, `high` from 10 to 30.
STEPS = {
    "drop_remainder": (
        "Drop every value that is 1 more than a multiple of {k}.",
        "return [value for value in values if value % {k} != 1]",
    ),
    "clamp": (
        "Raise values below {low} to {low}, and lower values above {high} to {high}.",
        "return [min(max(value, {low}), {high}) for value in values]",
    ),
    "running_sums": (
        "Replace each value by the sum of itself and all values before it.",
        "return [sum(values[: index + 1]) for index in range(len(values))]",
    ),
    "differences": (
        "From each value but the first, subtract the one that stood before it.",
        "return values[:1] + [after - before for before, after in zip(values, values[1:])]",
    ),
    "last_occurrences": (
        "Of values that are equal, keep only the last.",
        "return [value for index, value in enumerate(values) if value not in values[index + 1 :]]",
    ),
    "rotate": (
        "Move the first value to the end, {k} times over; an empty list stays empty.",
        "cut = {k} % len(values) if values else 0\nreturn values[cut:] + values[:cut]",
    ),
    "window_maxima": (
        "Replace the list by the largest value of every {k} consecutive ones, from left to right; "
        "a list shorter than {k} becomes empty.",
        "starts = range(len(values) - {k} + 1)\n"
        "return [max(values[start : start + {k}]) for start in starts]",
    ),
    "sort_by_distance": (
        "Sort by distance from {high}, nearest first; of two as near, the larger comes first.",
        "return sorted(values, key=lambda value: (abs(value - {high}), -value))",
    ),
    "reverse_blocks": (
        "Cut the list into blocks of {k} from the left, and reverse each block, a shorter last one "
        "too.",
        "blocks = [values[start : start + {k}] for start in range(0, len(values), {k})]\n"
        "return [value for block in blocks for value in reversed(block)]",
    ),
    "merge_runs": (
        "Replace each longest run of neighbours that are all even, or all odd, by its sum.",
        "sums = []\n"
        "for index, value in enumerate(values):\n"
        "    if index > 0 and (value - values[index - 1]) % 2 == 0:\n"
        "        sums[-1] += value\n"
        "    else:\n"
        "        sums.append(value)\n"
        "return sums",
    ),
    "next_greater": (
        "Replace each value by the first later one that is greater, or by {low} if there is none.",
        "return [\n"
        "    next((later for later in values[index:] if later > value), {low})\n"
        "    for index, value in enumerate(values)\n"
        "]",
    ),
    "ranks": (
        "Replace each value by the number of values in the list that are smaller.",
        "return [sum(other < value for other in values) for value in values]",
    ),
    "add_positions": (
        "To each value add {k} times its position, counted from 1.",
        "return [value + {k} * place for place, value in enumerate(values, 1)]",
    ),
    "drop_valleys": (
        "Drop, all at once, every value that has two neighbours and is smaller than both.",
        "inner = range(1, len(values) - 1)\n"
        "valleys = {{i for i in inner if values[i] < min(values[i - 1], values[i + 1])}}\n"
        "return [value for index, value in enumerate(values) if index not in valleys]",
    ),
    "evens_first": (
        "Move the even values ahead of the odd ones, and keep the order within each kind.",
        "evens = [value for value in values if value % 2 == 0]\n"
        "return evens + [value for value in values if value % 2 != 0]",
    ),
    "divide": (
        "Divide each value by {k}, rounding towards zero.",
        "return [value // {k} if value >= 0 else -(-value // {k}) for value in values]",
    ),
}


def step(name: str, **numbers: int) -> tuple[str, str]:
    """Its sentence, and a function of that name."""
    sentence, body = (text.format(**numbers) for text in STEPS[name])
    return sentence, f"def {name}(values):\n{textwrap.indent(body, '    ')}\n"


def pipeline(rng: Random, steps: int) -> Spec:
    """Some series of steps wipe out their input, and a guess would pass those."""
    while len(set((spec := _draw(rng, steps)).expected)) < len(spec.quick) / 2:
        pass
    return spec


def _draw(rng: Random, steps: int) -> Spec:
    names = rng.sample(list(STEPS), steps)
    drawn = [
        step(name, k=rng.randint(2, 4), low=rng.randint(-9, -1), high=rng.randint(10, 30))
        for name in names
    ]
    statement = (
        "`transform(values)` takes a list of integers, which may be empty, and returns the list "
        "that results from these steps, in this order.\n"
    ) + "".join(f"\n{number}. {sentence}" for number, (sentence, _) in enumerate(drawn, 1))
    chain = "".join(f"    values = {name}(values)\n" for name in names)
    modules = {
        "steps": "\n\n".join(function for _, function in drawn),
        "pipeline": f"def transform(values):\n{chain}    return values\n",
    }

    def call(length: int, spread: int) -> str:
        return f"transform({[rng.randint(-spread // 2, spread) for _ in range(length)]})"

    lengths = (0, 1, 2, 3, 4, 6, 9, 13, 18, 24, 31, 40)
    hidden = (call(length, spread) for length in lengths for spread in (6, 50))
    return Spec("transform", statement, modules, (call(7, 40), call(12, 40)), tuple(hidden))


# Sums over the numbers up to 10¹⁸ whose digits obey some rules: too many to try one by one.

MEASURES = ("how many there are", "their sum", "the sum of their squares")

_TALLY = '''\
from collections import defaultdict
from functools import cache

START = tuple(start for start, _, _ in RULES)


@cache
def advance(states, digit):
    """None once a rule is broken for good."""
    after = tuple(read(state, digit) for state, (_, read, _) in zip(states, RULES))
    return None if None in after else after


def extend(into, states, moments, digits):
    """Appends each digit to some numbers, known by their count, sum and sum of squares."""
    count, total, squares = moments
    for digit in digits:
        after = advance(states, digit)
        if after is not None:
            sums = into[after]
            sums[0] += count
            sums[1] += 10 * total + digit * count
            sums[2] += 100 * squares + 20 * digit * total + digit * digit * count


def up_to(limit):
    below, on_limit, prefix = {{}}, START, 0
    for place, top in enumerate(map(int, str(max(limit, 0)))):
        longer = defaultdict(lambda: [0, 0, 0])
        for states, moments in below.items():
            extend(longer, states, moments, range(10))
        if place > 0:
            extend(longer, START, (1, 0, 0), range(1, 10))
        if on_limit is not None:
            digits = range(1 if place == 0 else 0, top)
            extend(longer, on_limit, (1, prefix, prefix * prefix), digits)
            on_limit = advance(on_limit, top)
        below, prefix = longer, 10 * prefix + top
    ends = list(below.items())
    if on_limit is not None and limit > 0:
        ends.append((on_limit, (1, limit, limit * limit)))
    return sum(
        moments[{measure}]
        for states, moments in ends
        if all(accepts(state) for state, (_, _, accepts) in zip(states, RULES))
    )


def tally(low, high):
    return up_to(high) - up_to(low - 1)
'''


@dataclass(frozen=True)
class Rule:
    """An automaton over the digits, from the first."""

    sentence: str
    start: int
    read: str
    """The body of a function of `state` and `digit`."""
    accepts: str = "True"


def _residue(rng: Random) -> Rule:
    modulus = rng.choice((7, 9, 11, 13))
    rest, weight = rng.randrange(modulus), rng.choice((10, 1, -1))
    subject = {
        10: "The number",
        1: "The sum of its digits",
        -1: "Its last digit, minus the one before, plus the one before that, and so on,",
    }[weight]
    sentence = f"{subject} is congruent to {rest} modulo {modulus}."
    earlier = {10: "+ 10 * state", 1: "+ state", -1: "- state"}[weight]
    return Rule(sentence, 0, f"return (digit {earlier}) % {modulus}", f"state == {rest}")


def _neighbours(rng: Random) -> Rule:
    gap, total = rng.randint(2, 6), rng.randint(6, 13)
    sentence, broken = rng.choice(
        [
            (f"Neighbouring digits differ by at most {gap}.", f"abs(digit - state) > {gap}"),
            (f"No neighbouring digits differ by exactly {gap}.", f"abs(digit - state) == {gap}"),
            (f"No neighbouring digits add up to {total}.", f"digit + state == {total}"),
            (f"No digit exceeds the one before it by more than {gap}.", f"digit - state > {gap}"),
        ]
    )
    return Rule(sentence, -1, f"if state >= 0 and {broken}:\n    return None\nreturn digit")


def _occurrences(rng: Random) -> Rule:
    a, b = rng.sample(range(10), 2)
    return rng.choice(
        [
            Rule(
                f"The digit {a} occurs at most twice, and at least once.",
                0,
                f"seen = state + (digit == {a})\nreturn None if seen > 2 else seen",
                "state >= 1",
            ),
            Rule(
                f"The digits {a} and {b}, counted together, occur an odd number of times.",
                0,
                f"return (state + (digit == {a} or digit == {b})) % 2",
                "state == 1",
            ),
            Rule(
                f"No digit {b} stands anywhere after a digit {a}.",
                0,
                f"if state == 1 and digit == {b}:\n    return None\n"
                f"return 1 if digit == {a} else state",
            ),
        ]
    )


def tally(rng: Random) -> Spec:
    rules = {draw.__name__[1:]: draw(rng) for draw in (_residue, _neighbours, _occurrences)}
    measure = rng.randrange(len(MEASURES))
    statement = (
        "`tally(low, high)` takes integers with 1 <= low <= high <= 10**18. Of the integers from "
        "`low` to `high`, both included, it considers those that obey all these rules when written "
        f"in decimal, and returns {MEASURES[measure]}, exactly, within a second.\n"
    ) + "".join(f"\n- {rule.sentence}" for rule in rules.values())
    readers = "".join(
        f"def {name}(state, digit):\n{textwrap.indent(rule.read, '    ')}\n\n\n"
        for name, rule in rules.items()
    )
    table = "".join(
        f"    ({rule.start}, {name}, lambda state: {rule.accepts}),\n"
        for name, rule in rules.items()
    )
    legend = (
        "# The state before any digit, the state after another, and whether it may be the last."
    )
    modules = {
        "rules": f"{readers}{legend}\nRULES = [\n{table}]\n",
        "sums": _TALLY.format(measure=measure),
    }

    def call(digits: int) -> str:
        high = rng.randrange(10 ** (digits - 1), 10**digits)
        return f"tally({rng.randint(1, high // 3 + 1)}, {high})"

    shown = (call(3), call(4))
    quick = ("tally(1, 1)", "tally(1, 1000)", *map(call, (1, 2, 2, 2, 3, 3, 3, 3, 3, 3, 4)))
    return Spec("tally", statement, modules, shown, quick, (call(11), f"tally(1, {10**18})"))
