"""How a mathematical answer is written: its box, its spellings, its items and its unit."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

_TEXT = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mbox|math(?:rm|it|sf)|operatorname)\s*"
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "±": r"\pm "}
    | {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup "}
    | {"∈": r"\in ", "°": r"^\circ ", "º": r"^\circ ", "θ": r"\theta ", "~": " ", "⁄": "/"}
)
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:left|right)(?![a-z])\.?|\\[bB]igg?[lr]?(?![a-z])|\\displaystyle|\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|\s+", " "),
        (r"(?<!\\)\$|^\s*\\[(\[]|\\[)\]]\s*$", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(le|ge|ne)q(?:slant)?(?![a-z])", r"\\\1"),
        (r"\\lbrace", r"\\{"),
        (r"\\rbrace", r"\\}"),
        (r"\\varnothing|∅|\\\{ *\\\}", r"\\emptyset"),
        (r"(?<!\\)%", r"\\%"),
        (r"\^ *\{ *\\circ *\}|\\degree", r"^\\circ"),
        (r"\\(?:mathbf|boldsymbol|bm|underline|boxed)\s*\{([^{}]*)\}", r" \1 "),
        (r"\{ *\\(?:rm|bf|it) +([^{}]*)\}", r"\\text{\1}"),
        (_TEXT + r"\{([^a-zA-Z{}]*)\}", r"\1"),
        (r"\\math(?:rm|it)\s*\{([ei])\}", r" \1"),
        (r"\b(?:np|numpy|math)\.(?=[a-z])", r"\\"),
        (r"\*\*", "^"),
        (r"√ *(\d+(?:\.\d+)?|[a-zA-Z]|\([^()]*\)|\{[^{}]*\})", r"\\sqrt{\1}"),
        (r"(?<=\d) *\{,\} *(?=\d{3}(?!\d))", ""),
        (r"(?<=\d) +(?=\d{3}(?![\d/]))", ""),
        (r"(?<![\d.])\.(?=\d)", "0."),
        (r"(?<![\w.])(\d+(?:\.\d+)?)\.?[eE]\+?(-?)0*(\d+)(?![\w.])", r"(\1\\times10^{\2\3})"),
        (r"(?<=\d) *[x*] *(?=10 *\^)", r"\\times"),
        (r"\^ *(-\d+|\d\d+)", r"^{\1}"),
        (r"(?<![\d.])(\d+) +(\d+) */ *(\d+)", r"\1\\frac{\2}{\3}"),
        (r"^ *\+|[ .]+$", ""),
    )
]
_REPEATING = re.compile(r"(\d+)\.(\d*)\\(?:overline|bar) *\{(\d+)\}")
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_NUMBER = re.compile(
    r"(-?)\(?(\d+(?:\.\d+)?)(?:\\(?:times|cdot)10\^(?:\{\+?(-?\d{1,4})\}|(\d)))?\)?", re.ASCII
)

COMMA = rf"(?:, *)?(?:{_TEXT}\{{[ ,]*(?:and|or) *\}}|\b(?:and|or)\b)|[,;]"
_TOKEN = r"\\begin\{\w+\}|\\end\{\w+\}|\\[lr]angle|\\[a-zA-Z]+|\\.|."

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "k": 10**3, "lakh": 10**5}
SCALES |= {"million": 10**6, "crore": 10**7, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
_NO_UNIT = re.compile(
    r"or|and|not?|n't|is|if|but|may(be)?|perhaps|either|to|at|than|least|most|more|less|fewer|over"
    r"|under|above|below|plus|minus|negative|time|twice|doubled?|tripled?|hal(f|ve)|third|factorial"
    r"|squared|cubed|root|pi|wrong|incorrect|zero|one|two|three|four|five|six|seven|eight|nine|ten"
    r"|eleven|twelve|\w+teen|(twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|(four|fif|six|seven|eigh|nin|ten|hundred|thousand|\w+llion)th|\w+llion"
)
"""Words that change the value before them, or hedge it."""
_ABBREVIATIONS = {
    word: short
    for short, words in {
        "m": "meter metre", "cm": "centimeter centimetre", "mm": "millimeter millimetre",
        "km": "kilometer kilometre", "g": "gram", "kg": "kilogram", "mg": "milligram",
        "s": "second sec", "min": "minute", "h": "hour hr", "ft": "foot feet", "in": "inch inche",
        "yd": "yard", "mi": "mile", "lb": "pound", "oz": "ounce", "L": "liter litre l",
        "mL": "milliliter millilitre ml", "J": "joule", "N": "newton", "W": "watt", "V": "volt",
        "K": "kelvin", "C": "celsius", "F": "fahrenheit", "°": "degree deg", "rad": "radian",
        "%": "percent", "$": "dollar usd", "€": "euro", "/": "per", "square": "sq",
    }.items()
    for word in words.split()
}  # fmt: skip
_WRITTEN = rf"{_TEXT}\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|\^\\circ|\\%"
_BARE = (
    r"(?<![\\a-zA-Z])(?:[a-zA-Z]{3,}|[ckm]m|[km]g|m[lL]|ft|in|lb|oz|hr|sq|or|to|m/s)(?![a-zA-Z])"
)
_POWER = r"\^(?:\d|\{-?\d\})"
_UNIT = re.compile(rf"(?:{_WRITTEN}|(?<= ){_BARE})(?:{_WRITTEN}|{_BARE}|{_POWER}|\\cdot|[ /CF])*$")


def boxed(text: str) -> list[str]:
    """What the closed boxes hold, apart from empty ones."""
    found = []
    for piece in re.split(r"\\(?:boxed|fbox)\s*\{", text)[1:]:
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", piece):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                found.append(piece[: brace.start()].strip())
                break
    return list(filter(None, found))


def respell(text: str) -> str:
    """One spelling, in LaTeX, for what can be typed in many ways."""
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻]+", lambda power: f"^{{{_folded(power[0])}}}", text)
    text = re.sub("[₀-₉]+", lambda index: f"_{{{_folded(index[0])}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda part: f" {_folded(part[0])}", text)
    text = _folded(text.translate(_SYMBOLS)).translate(_SYMBOLS)
    text = re.sub(r"(?<=\d),\\! *(?=\d{3})", "", text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    if len(grouped := _GROUPED.findall(text)) == 1 and not re.search(r"[(\[]|\\\{", text):
        text = text.replace(grouped[0], grouped[0].replace(",", ""))
    return _REPEATING.sub(_as_fraction, text).strip()


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, repeated = decimal.groups()
    value = int(whole + fixed) + Fraction(int(repeated), 10 ** len(repeated) - 1)
    return rf"(\frac{{{value.numerator}}}{{{value.denominator * 10 ** len(fixed)}}})"


def unwrapped(text: str) -> str:
    return re.sub(_TEXT + r"\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 ", text).strip()


def compact(text: str) -> str:
    """Without fonts, and without the spaces and braces that mean nothing."""
    text = re.sub(r"(?<=[_^])\{ *(\w) *\}", r"\1 ", unwrapped(text))
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split()))


def split(text: str, separator: str) -> list[str]:
    """At the separators outside all brackets."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"(?P<separator>{separator})|{_TOKEN}", text):
        if token["separator"] is None:
            depth += bool(re.match(r"[(\[{]|\\(\{|begin|langle)", token[0]))
            depth -= bool(re.match(r"[)\]}]|\\(\}|end|rangle)", token[0]))
            if depth < 0:
                return []
        elif not depth:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


@dataclass(frozen=True)
class Items:
    """A tuple, an interval, a set or a bare list. A lone value is a bare list of one."""

    brackets: str
    items: list[str]

    @classmethod
    def of(cls, text: str) -> "Items":
        inside = re.fullmatch(r"([(\[]|\\\{|\\langle)(.*)([)\]]|\\\}|\\rangle)", text)
        if inside and (items := split(inside[2], COMMA)):
            if inside[1] == r"\{":
                return cls("{}", _both_signs(items))
            if len(items) > 1:
                return cls("()" if "angle" in inside[1] else inside[1] + inside[3], items)
        return cls("", _both_signs(split(text, COMMA) or [text]))


def _both_signs(items: list[str]) -> list[str]:
    signed = []
    for item in items:
        signs = "+-" if item.count(r"\pm") == 1 else "+"
        signed += [item.replace(r"\pm", s).removeprefix("+") if signs[1:] else item for s in signs]
    return [item.strip() for item in signed]


@dataclass(frozen=True)
class ValueWithUnit:
    value: str
    unit: frozenset[str]

    @classmethod
    def of(cls, text: str) -> "ValueWithUnit | None":
        """None if the words after the value hedge it, or change it in a way that is not known."""
        words = []
        if money := re.match(r"(-?) *\\?([$€£¥]) *(.+)", text):
            text, words = money[1] + money[3], [money[2]]
        unit = _UNIT.search(text)
        if unit and re.search(r"(?:[\d})!]|\\pi) *$", text[: unit.start()]):
            text, words = text[: unit.start()].strip(), words + _words(unit[0])
        for word in [word for word in words if word in SCALES]:
            words.remove(word)
            text = rf"({text})\times{SCALES[word]}"
        hedges = (_NO_UNIT.fullmatch(word) or re.match(r"\d", word) for word in words)
        return None if any(hedges) else cls(text, frozenset(words))


def _words(unit: str) -> list[str]:
    """Singular and abbreviated, with each power beside its unit: `square feet` is `ft^2`."""
    unit = unwrapped(unit).replace(r"^\circ", "°").replace(r"\cdot", " ")
    words: list[str] = []
    sign, power = 1, 1
    for word, raised in re.findall(r"([a-zA-Z']+|\d+|[°%/])\.? *(?:\^\{?(-?\d))?", unit):
        if len(word) > 2:
            word = word.lower().removesuffix("s")
        word = _ABBREVIATIONS.get(word, word)
        if word == "/":
            sign = -1
        elif word in ("square", "cubic"):
            power = 2 if word == "square" else 3
        else:
            exponent, power = sign * power * int(raised or 1), 1
            words.append(word if exponent == 1 else f"{word}^{exponent}")
    return words


def number(text: str) -> Fraction | None:
    """The value of a plain decimal, with or without a power of ten."""
    if not (found := _NUMBER.fullmatch(compact(text))) or text.count("(") != text.count(")"):
        return None
    sign, digits, *exponents = found.groups()
    return Fraction(sign + digits) * Fraction(10) ** int(exponents[0] or exponents[1] or 0)


def clock(text: str) -> tuple[int, str] | None:
    """The hour, from 0 if it says a.m. or p.m., and the rest: `4:30 p.m.` is (16, "30")."""
    found = re.fullmatch(r"(\d\d?)((?::[0-5]\d){0,2})(?:([ap])\.?m\.?)?", compact(text).lower())
    if not found or not (found[2] or (found[3] and re.search(r"(?i)[ {.]\s*[apm]", text))):
        return None
    hour = int(found[1])
    if found[3] and 1 <= hour <= 12:
        hour = hour % 12 + 12 * (found[3] == "p")
    elif found[3]:
        return None
    return hour, found[2][1:] or "00"


def numeral(text: str) -> tuple[str, str] | None:
    """The digits and the base of `52_8`."""
    pattern = r"\(?(-?[\dA-F]*\d[\dA-F.]*)\)?(?:_|\(?base)\{?\(?(\w+)\)?\}?"
    found = re.fullmatch(pattern, compact(text))
    return (found[1], found[2]) if found else None


def phrase(text: str) -> str | None:
    """An answer in words, or a choice's letter. Bare letters that spell no word are a product."""
    bare = unwrapped(text)
    if choice := re.fullmatch(r"\( *([a-zA-Z]) *\)", bare):
        return choice[1].casefold()
    if not re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ '.]|(?<=\w\w)-(?=\w\w))*", bare):
        return None
    is_word = len(bare) > 1 and re.search("(?i)[aeiou]", bare) and bare not in "abcd"
    return " ".join(bare.casefold().split()).rstrip(".") if is_word or bare != text else None
