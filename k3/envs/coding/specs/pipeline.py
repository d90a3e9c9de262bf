"""A list of integers goes through a series of steps."""

import textwrap
from random import Random

from k3.envs.coding.specs.spec import Spec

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
