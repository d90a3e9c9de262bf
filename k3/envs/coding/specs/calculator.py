"""An interpreter for a language of expressions whose grammar is drawn, so no known one fits."""

from dataclasses import dataclass
from random import Random

from k3.envs.coding.specs.spec import Spec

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
