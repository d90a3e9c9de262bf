"""Pretraining data that is generated or built in: drawings, scattered facts, drills, digits.

Source code holds almost none of them, and a conversation spends sixty tokens of markup on each
few. They are the steps from which tasks are built, and never a task's whole problem.
"""

import functools
import io
from dataclasses import dataclass
from itertools import pairwise
from random import Random

import numpy as np
import PIL.Image
from PIL import ImageDraw

from k3.chat import Tokenizer
from k3.config.supervised import FACT_CONTEXT
from k3.data.shards import Tokens, TokenShard
from k3.records.message import Image

# Images rendered from code, captioned with that code or with the coordinates of their parts.

COLOURS = ("red", "green", "blue", "orange", "purple", "black", "brown", "cyan")
SIDES = (56, 84, 112)

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class CaptionedDrawing:
    code: str
    """Python for Pillow, which leaves the result in `image`."""
    boxes: dict[str, Box]
    """Each part's left, top, right and bottom pixel, by its description."""

    def render(self) -> PIL.Image.Image:
        """The caption itself is run, so the two cannot disagree. It holds nothing of a user's."""
        names = {"Image": PIL.Image, "ImageDraw": ImageDraw}
        exec(self.code, names)
        image = names["image"]
        assert isinstance(image, PIL.Image.Image)
        return image


def drawing(rng: Random) -> CaptionedDrawing:
    """A bar chart, or shapes. Each part has a column of its own, so that none hides another."""
    width, height, chart = rng.choice(SIDES), rng.choice(SIDES), rng.random() < 0.3
    colours = rng.sample(COLOURS, rng.randint(2, 5) if chart else rng.randint(1, 3))
    column, boxes = width // len(colours), {}
    lines = [
        f'image = Image.new("RGB", ({width}, {height}), "white")',
        "draw = ImageDraw.Draw(image)",
    ]
    for index, colour in enumerate(colours):
        if chart:
            kind, left, top = "bar", index * column + 2, rng.randrange(height - 8)
            right, bottom = left + column - 4, height - 3
        else:
            kind = rng.choice(("rectangle", "ellipse", "triangle"))
            left, top = index * column + rng.randrange(column - 12), rng.randrange(height - 12)
            right = rng.randrange(left + 10, (index + 1) * column)
            bottom = rng.randrange(top + 10, height)
        boxes[f"{colour} {kind}"] = box = (left, top, right, bottom)
        call = f"{'ellipse' if kind == 'ellipse' else 'rectangle'}({box}"
        if kind == "triangle":
            call = f"polygon({[(left, bottom), ((left + right) // 2, top), (right, bottom)]}"
        lines.append(f'draw.{call}, fill="{colour}")')
    return CaptionedDrawing("\n".join(lines), boxes)


def captioned_drawing(rng: Random) -> tuple[bytes, str]:
    """Half have their code, a quarter absolute coordinates, and a quarter normalised ones."""
    made = drawing(rng)
    image, file = made.render(), io.BytesIO()
    image.save(file, "PNG")
    if (form := rng.random()) < 0.5:
        return file.getvalue(), made.code
    lines = []
    for name, box in made.boxes.items():
        shares = [round(at / side, 2) for at, side in zip(box, image.size * 2, strict=True)]
        where = f"{list(box)} in pixels" if form < 0.75 else f"{shares} of the picture"
        lines.append(f"The {name} is at {where}.")
    return file.getvalue(), "\n".join(lines)


# Long-context tasks: facts scattered over real text, and a question that needs several of them.

MOST = 16
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


@dataclass(frozen=True)
class Puzzle:
    needed: list[str]
    decoys: list[str]
    question: str
    answer: str


def puzzle(rng: Random, count: int) -> Puzzle:
    """The answer depends on each of `count` facts."""
    codes = rng.sample(range(len(_SYLLABLES) ** 3), 2 * count)
    base = len(_SYLLABLES)
    names = ["".join(_SYLLABLES[code // base**i % base] for i in range(3)) for code in codes]
    values = [rng.randrange(10, 100) for _ in names]
    facts = [f"{name} holds {value}." for name, value in zip(names, values, strict=True)]
    asked, own = ", ".join(names[:count]), values[:count]
    match rng.randrange(3):
        case 0:
            question, answer = f"What do {asked} hold?", ", ".join(map(str, own))
        case 1:
            question = f"What do {asked} hold together?"
            answer = f"{'+'.join(map(str, own))}={sum(own)}"
        case _:
            for index in range(2 * count):
                if index % count:
                    facts[index] = f"{names[index]} holds what {names[index - 1]} does."
            question = f"What does {names[count - 1]} hold?"
            answer = f"{' = '.join(names[count - 1 :: -1])} = {values[0]}"
    return Puzzle(facts[:count], facts[count:], question, answer)


def scattered_facts(text: TokenShard, tokenizer: Tokenizer, context: int, rng: Random) -> Tokens:
    """One document of exactly `context + 1` tokens. Each equal stretch holds one needed fact."""
    task = puzzle(rng, min(MOST, max(2, context // FACT_CONTEXT)))
    count = len(task.needed)
    facts = rng.sample(task.needed, count) + task.decoys
    places = [(i + rng.random()) / count for i in range(count)] + [
        rng.random() for _ in task.decoys
    ]
    notes = [tokenizer.encode(f"\n{fact}\n") for _, fact in sorted(zip(places, facts, strict=True))]
    ending = [*tokenizer.encode(f"\n{task.question}\n{task.answer}"), tokenizer.eos]
    room = context - sum(map(len, notes)) - len(ending)

    start = rng.randrange(max(1, len(text.tokens) - room))
    filler = np.array(text.tokens[start : start + room])
    filler[filler >= tokenizer.first_reserved] = tokenizer.encode("\n")[0]
    filler = np.resize(filler, room)
    cuts = pairwise([0, *(int(place * room) for place in sorted(places)), room])
    stretches = zip(cuts, [*notes, ending], strict=True)
    return np.concatenate(
        [[tokenizer.bos], *(part for (a, b), note in stretches for part in (filler[a:b], note))]
    )


# Tables of single sums, differences and products: the mathematics of a very small model.

LARGEST = 45
FACTS = 200


def drill(rng: Random) -> str:
    """One document."""
    facts = []
    for _ in range(FACTS):
        digit = rng.randint(1, 9)
        other = rng.randint(0, LARGEST - digit)
        factor = rng.randint(1, LARGEST // digit)
        addition = f"{other}+{digit}={other + digit}"
        subtractions = [f"{other + digit}-{digit}={other}", f"{other + digit}-{other}={digit}"]
        product = f"{factor}*{digit}={factor * digit}"
        facts += rng.choices([addition, *subtractions, product], [3, 3, 3, 1])
    return ",".join(facts)


# scikit-learn's 1,797 handwritten digits, from the UCI set by E. Alpaydin and C. Kaynak.

SIDE = 28


@dataclass(frozen=True)
class Digit:
    image: Image
    label: int
    content: str
    """The original pixels, which decide the split."""


@functools.cache
def digits() -> list[Digit]:
    """Light on dark, enlarged from 8 × 8 to the area of one token."""
    from sklearn.datasets import load_digits  # A second of imports that text-only runs are spared.

    data, result = load_digits(), []
    for pixels, label in zip(data.images, data.target, strict=True):
        small = PIL.Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        large = small.resize((SIDE, SIDE), PIL.Image.Resampling.BICUBIC).convert("RGB")
        result.append(Digit(Image(np.asarray(large)[None]), int(label), small.tobytes().hex()))
    return result
