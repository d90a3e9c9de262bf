"""Draws a tool, a request for it and the call that answers it.

Names, types and descriptions are drawn anew each time, so a model can only read them off the tool.
"""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

from k3.data.corpus import Split
from k3.envs.env import Content, held_out
from k3.envs.function_calls import catalogue
from k3.envs.function_calls.catalogue import ACTIONS, VALUES, Function, Parameter
from k3.envs.text import listing, spelled

T = TypeVar("T")

MOST_PARAMETERS = {1: 3, 2: 5, 3: 3}
"""By level. The third adds a tool that does not fit."""

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_CHARACTERS = {"9": "123456789", "A": string.ascii_uppercase, "B": "ACGT"}
_SMALL_WORDS = ("the", "a", "an", "of", "on", "in")


@dataclass(frozen=True)
class Argument:
    parameter: Parameter
    name: str
    schema: dict[str, Any]
    value: Any
    said: str
    """The value as the request has it, such as `5%` for 0.05."""
    default: Any


def compose(rng: Random, split: Split, level: int) -> Content:
    writer = _Writer(rng, split)
    function, other = rng.sample(held_out(catalogue.FUNCTIONS, split, every=10), 2)
    tool, arguments = writer.tool(function, MOST_PARAMETERS[level])
    required = tool["parameters"]["required"]
    given = [a for a in arguments if a.name in required or rng.random() < 0.65]
    # As in BFCL's answers, an empty text means that the argument may be left out.
    accepted = {a.name: ["", a.default] for a in arguments if a.default is not None}
    accepted |= {a.name: [a.value] for a in given}
    tools = [tool]
    if level == 3 and (decoy := writer.tool(other, 2)[0])["name"] != tool["name"]:
        tools.append(decoy)
    return {
        "messages": [{"role": "user", "content": writer.request(function, given)}],
        "tools": rng.sample(tools, len(tools)),
        "calls": [{"name": tool["name"], "accepted": accepted}],
        "solution": {a.name: a.value for a in given},
        "split": split,
    }


@dataclass(frozen=True)
class _Writer:
    rng: Random
    split: Split

    def pick(self, wordings: Sequence[T]) -> T:
        return self.rng.choice(held_out(wordings, self.split))

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def tool(self, function: Function, most: int) -> tuple[Content, list[Argument]]:
        rng, arguments = self.rng, list[Argument]()
        room = min(len(function.optional), max(0, most - len(function.required)))
        extra = rng.sample(function.optional, max(rng.randint(0, room), rng.randint(0, room)))
        needed = [*function.required, *(p for p in extra[:1] if self.chance(0.3))]
        for parameter in (*function.required, *extra):
            taken = [argument.name for argument in arguments]
            arguments.append(self.argument(function, parameter, parameter in needed, taken))
        # The call follows the tool's order, which the request need not.
        head = arguments[: len(needed)]
        if self.chance(0.3) and not _is_a_pair(head):
            rng.shuffle(head)
        arguments[: len(needed)] = head
        labels = listing([_label(argument.name) for argument in head])
        tail = rng.choice(("", "", "", f" given the {labels}", f" based on {labels}"))
        schema = {
            "type": "object",
            "properties": {argument.name: argument.schema for argument in arguments},
            "required": [argument.name for argument in head],
        }
        purpose = f"{rng.choice(ACTIONS[function.action]).title()} {function.subject}{tail}."
        tool = {"name": self.name(function), "description": purpose, "parameters": schema}
        return tool, arguments

    def name(self, function: Function) -> str:
        rng, module = self.rng, function.module
        verb = rng.choice(ACTIONS[function.action])
        parts = re.split(" (?:of|on|in) ", function.subject)[:: rng.choice((-1, -1, 1))]
        words = [word for part in parts for word in part.split() if word not in _SMALL_WORDS]
        noun, suffix = "_".join(words), rng.choice(("info", "data", "tool", "api", "service", "v2"))
        return rng.choice(
            (
                *(f"{verb}_{noun}", f"{verb}_{noun}", f"{verb}_{noun}_{suffix}", noun),
                *(f"{module}.{verb}_{noun}", f"{module}.{noun}", f"{noun}.{verb}"),
                *(f"{module}_{suffix}.{verb}_{words[-1]}", f"{module}.{noun}.{verb}"),
                *(f"{module}_{noun}", _camel(f"{verb}_{noun}")),
            )
        )

    def argument(
        self, function: Function, parameter: Parameter, required: bool, taken: Sequence[str]
    ) -> Argument:
        rng = self.rng
        name = rng.choice([n for n in parameter.names if n not in taken] or parameter.names)
        owner = function.subject.split()[-1]
        if parameter.unit == "#":
            name = rng.choice(("{}", "num_{}", "number_of_{}", "total_{}")).format(name)
        elif name in taken or ("_" not in name and owner not in name and self.chance(0.12)):
            name = f"{owner}_{name}"
        name = _camel(name) if self.chance(0.06) else name
        value, said, note = self.value(parameter)
        schema: dict[str, Any] = {"type": _TYPES[type(value)]}
        if isinstance(value, list):
            schema["items"] = {"type": _TYPES[type(value[0])]}
        elif parameter.values in ("quantity", "$") and self.chance(0.25):
            schema["type"] = "number"
        if "," in parameter.values and self.chance(0.7):
            schema["enum"] = parameter.values.split(",")
        label = _label(parameter.names[0])
        own = f"Number of {label}" if parameter.unit == "#" else f"The {label}"
        if parameter.unit != "#" and " of a " in function.subject and self.chance(0.5):
            own += f" of the {owner}"
        text = (parameter.description or own) + note
        # Examples and defaults are there to be left alone.
        (other, _, other_note), default = self.value(parameter), None
        if type(other) is type(value) and other_note == note and not isinstance(other, list):
            if not required and self.chance(0.45):
                default = other
            elif isinstance(other, str) and "enum" not in schema and self.chance(0.12):
                text += f", e.g. {other}"
        if default is not None and self.chance(0.6):
            text += f". {rng.choice(('Default is', 'Defaults to', 'If not given,'))} {default}"
        elif default is not None:
            schema["default"] = default
        schema["description"] = f"{text}."
        return Argument(parameter, name, schema, value, said, default)

    def value(self, parameter: Parameter) -> tuple[Any, str, str]:
        """A value, how a request says it, and what the description must add for it to be known."""
        rng, kind, unit = self.rng, parameter.values, parameter.unit
        if kind.endswith("*"):
            drawn = (self.scalar(kind[:-1]) for _ in range(rng.randint(2, 3 if "@" in kind else 5)))
            items = list(dict.fromkeys(drawn))
            bracketed = "@" not in kind and self.chance(0.5)
            return items, str(items) if bracketed else listing(list(map(str, items))), ""
        if kind == "flag":
            return self.chance(0.65), "", ""
        if kind == "%":
            percent = rng.choice((rng.randint(1, 9), rng.randint(1, 60), rng.randint(1, 9) + 0.5))
            if self.chance(0.6):
                note = rng.choice((", as a decimal", ", from 0 to 1", " as a fraction"))
                return round(percent / 100, 3), f"{percent}%", note
            return percent, f"{percent}%", " in percent"
        if kind == "$":
            money = rng.randint(2, 99) * 10 ** rng.randint(0, 4)
            return money, rng.choice((f"${money}", f"${money:,}", f"{money} dollars")), ""
        if kind == "date":
            year, month, day = rng.randint(2015, 2030), rng.randint(1, 12), rng.randint(1, 28)
            iso, name = f"{year}-{month:02}-{day:02}", VALUES["month"][month - 1]
            said = rng.choice((iso, f"{name} {day}, {year}", f"{day} {name} {year}"))
            return (iso, said, ", as YYYY-MM-DD") if self.chance(0.6) else (said, said, "")
        if kind == "quantity":
            size = self.scalar(rng.choice(("2-20", "2-20", "10-500", "0.1-30.0")))
            said = f"{size} {unit}".strip() if self.chance(0.8) else str(size)
            return size, said, f" in {unit}" if unit else ""
        value = self.scalar(kind)
        if isinstance(value, int):
            return value, spelled(value) if self.chance(0.25) else str(value), ""
        return value, str(value).replace("_", " ") if "," in kind else str(value), ""

    def scalar(self, kind: str) -> Any:
        rng = self.rng
        if bounds := re.fullmatch(r"(-?[\d.]+)-([\d.]+)", kind):
            if "." in kind:
                return round(rng.uniform(float(bounds[1]), float(bounds[2])), rng.choice((1, 1, 2)))
            return rng.randint(int(bounds[1]), int(bounds[2]))
        if "," in kind:
            return rng.choice(kind.split(","))
        pool = kind.removeprefix("@")
        if pool in catalogue.PATTERNS:
            pattern = rng.choice(catalogue.PATTERNS[pool])
            return re.sub(r"{(\w+)}", lambda slot: self.scalar(slot[1]), pattern)
        return rng.choice(_CHARACTERS.get(pool) or VALUES[pool])

    def request(self, function: Function, given: Sequence[Argument]) -> str:
        rng, subject = self.rng, function.subject
        phrases, quantities, statements = list[str](), list[str](), list[str]()
        opener, quantity = self.pick(catalogue.QUANTITIES)
        in_order = _is_a_pair(given)
        for argument in sorted(given, key=lambda a: _place(function, a)):
            parameter, said = argument.parameter, argument.said
            label = _label(parameter.names[0] if self.chance(0.7) else argument.name)
            if parameter.values == "flag":
                phrases.append(rng.choice(parameter.ways[not argument.value :: 2]))
            elif parameter.unit == "#":
                phrases.append(f"with {said} {parameter.names[0]}")
            elif len(given) > 1 and not in_order and self.chance(0.12):
                statement = self.pick(catalogue.STATEMENTS).format(label=label, value=said)
                statements.append(_capitalised(statement))
            elif not parameter.ways:
                quantities.append(quantity.format(label=label, value=said))
            elif (way := rng.choice(parameter.ways)).startswith("<"):
                subject = _before_noun(subject, way[1:].format(said))
            else:
                phrases.append(way.format(said))
        if quantities:
            rng.shuffle(quantities)
            phrases.append(f"{opener} {listing(quantities)}")
        if len(phrases) > 1 and not in_order and self.chance(0.25):
            phrases[:2] = phrases[1::-1]
        phrases.sort(key=lambda phrase: phrase.startswith("and ") and not in_order)
        asks = function.action in ("compute", "get", "predict") and self.chance(0.45)
        frame = self.pick(catalogue.QUESTIONS if asks else catalogue.COMMANDS)
        verb = rng.choice(ACTIONS[function.action]).replace("search", "search for")
        sentence = _capitalised(frame.format(verb=verb, it=" ".join([subject, *phrases])))
        if statements and sentence[-1] not in ".?":
            sentence += "."
        parts = [*statements, sentence] if self.chance(0.4) else [sentence, *statements]
        opening = [self.pick(catalogue.OPENINGS)] if self.chance(0.08) else []
        return re.sub(r"\ban? (?=(\w))", _article, " ".join(opening + parts))


def _is_a_pair(arguments: Sequence[Argument]) -> bool:
    """Whether their phrases make sense only in their order, as in "between 3 and 4"."""
    return any(argument.parameter.names[0] in ("first", "amount") for argument in arguments)


def _place(function: Function, argument: Argument) -> int:
    return (*function.required, *function.optional).index(argument.parameter)


def _before_noun(subject: str, words: str) -> str:
    article, _, rest = subject.partition(" ")
    if article in _SMALL_WORDS:
        return f"{article} {words.removeprefix('the ')} {rest}"
    return f"{words} {subject}"


def _article(found: re.Match[str]) -> str:
    following = found.string[found.end() :]
    if following.startswith(("is ", "= ", "of ")):  # A parameter's name, and no article.
        return found[0]
    return "an " if re.match("(?i)[aeio]|8|1[18] ", following) else "a "


def _label(name: str) -> str:
    return re.sub("(?=[A-Z])|_", " ", name).lower()


def _camel(name: str) -> str:
    return re.sub("_(.)", lambda letter: letter[1].upper(), name)


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
