"""General: answer a question about a drawn image, with Python to crop, zoom, measure and plot."""

import io
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from random import Random

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from k3.envs.answers import INSTRUCTION, Question, thought
from k3.envs.env import Content, Style, ToolResult, call, say, tool
from k3.records.message import Image, Message
from k3.sandbox import require_isolation

# Images drawn from a seed. Each kind gives a question, its answer, and a program for it.

COLOURS = {
    "red": (220, 40, 40),
    "green": (30, 160, 60),
    "blue": (40, 80, 220),
    "orange": (250, 160, 20),
    "purple": (150, 50, 190),
}
SHAPES = ("circle", "square", "triangle")
LABEL_CELL, MAZE_CELL, MAZE_SIZE = 64, 12, 51

_OPEN = """import numpy as np
from PIL import Image
picture = Image.open("picture.png").convert("RGB")
pixels = np.array(picture)
"""


@dataclass(frozen=True)
class Drawing:
    image: PIL.Image.Image
    question: str
    answer: str
    program: str
    """It prints the answer, or saves an image from which the answer is easy to read."""


def _shape(pen: ImageDraw.ImageDraw, shape: str, colour: str, x: int, y: int, size: int) -> None:
    box, fill = (x, y, x + size, y + size), COLOURS[colour]
    if shape == "triangle":
        pen.polygon([(x, y + size), (x + size, y + size), (x + size // 2, y)], fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill)


def scatter(rng: Random, cells: int) -> Drawing:
    image = PIL.Image.new("RGB", (cells * 28,) * 2, "white")
    pen, kinds = ImageDraw.Draw(image), list(itertools.product(SHAPES, COLOURS))
    shape, colour = wanted = kinds.pop(rng.randrange(len(kinds)))
    count = rng.randint(1, cells**2 // 4)
    places = rng.sample(range(cells**2), cells**2 * 2 // 3)
    for index, place in enumerate(places):
        x, y = (28 * n + rng.randint(1, 6) for n in divmod(place, cells))
        _shape(pen, *(wanted if index < count else rng.choice(kinds)), x, y, rng.randint(14, 19))
    low, high = {"triangle": (0, 0.65), "circle": (0.65, 0.9), "square": (0.9, 1)}[shape]
    program = f"""{_OPEN}from scipy import ndimage
mask = (abs(pixels - {COLOURS[colour]}) < 40).all(-1)
fills = [mask[box].mean() for box in ndimage.find_objects(ndimage.label(mask)[0])]
print(sum({low} < fill <= {high} for fill in fills))"""
    return Drawing(image, f"How many {colour} {shape}s are there?", str(count), program)


def labels(rng: Random, cells: int = 32) -> Drawing:
    image = PIL.Image.new("RGB", (cells * LABEL_CELL,) * 2, "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(10)
    colour, *others = rng.sample(list(COLOURS), len(COLOURS))
    codes = rng.sample(range(10_000, 100_000), 300)
    for code, place in zip(codes, rng.sample(range(cells**2), len(codes)), strict=True):
        x, y = (LABEL_CELL * n + rng.randint(2, 24) for n in divmod(place, cells))
        _shape(
            pen, rng.choice(SHAPES), rng.choice(others) if code != codes[0] else colour, x, y, 10
        )
        pen.text((x, y + 13), str(code), (90, 90, 90), font)
    program = f"""{_OPEN}y, x = np.argwhere((abs(pixels - {COLOURS[colour]}) < 40).all(-1)).min(0)
picture.crop((x - 6, y - 6, x + 42, y + 30)).resize((384, 288), Image.LANCZOS).save("zoom.png")"""
    return Drawing(image, f"Which number is under the only {colour} shape?", str(codes[0]), program)


def maze(rng: Random) -> Drawing:
    """A spanning tree with some more walls removed, so that there are many ways round."""
    odd = range(1, MAZE_SIZE, 2)
    rooms = list(itertools.product(odd, odd))
    inside, trail, free = set(rooms), [rooms[0]], {rooms[0]}
    while trail:
        x, y = trail[-1]
        if ahead := [r for r in _around(x, y, 2) if r in inside and r not in free]:
            trail.append(room := rng.choice(ahead))
            free |= {room, ((x + room[0]) // 2, (y + room[1]) // 2)}
        else:
            trail.pop()
    free |= {(x + 1, y) for x, y in rng.sample(rooms, 40) if (x + 2, y) in inside}
    start, end = rng.choice(rooms[:100]), rng.choice(rooms[-100:])
    distance, queue = {start: 0}, deque([start])
    while queue:
        cell = queue.popleft()
        for step in _around(*cell, 1):
            if step in free and step not in distance:
                distance[step] = distance[cell] + 1
                queue.append(step)
    image = PIL.Image.new("RGB", (MAZE_SIZE,) * 2)
    for cell in free:
        image.putpixel(cell, {start: COLOURS["green"], end: COLOURS["red"]}.get(cell, (255,) * 3))
    question = (
        f"This maze is {MAZE_SIZE} by {MAZE_SIZE} cells, and the black ones are walls. What is the "
        "least number of steps, each to a cell that shares a side, from the green cell to the red?"
    )
    program = f"""{_OPEN}cells = pixels[::{MAZE_CELL}, ::{MAZE_CELL}].astype(int)
redness = cells[..., 0] - cells[..., 1]
reached, steps = redness < -50, 0
while not reached[redness > 50].any():
    near = sum(np.roll(reached, shift, axis) for shift in (1, -1) for axis in (0, 1))
    reached, steps = reached | (near > 0) & cells.any(-1), steps + 1
print(steps)"""
    image = image.resize((MAZE_SIZE * MAZE_CELL,) * 2, PIL.Image.Resampling.NEAREST)
    return Drawing(image, question, str(distance[end]), program)


def _around(x: int, y: int, step: int) -> tuple[tuple[int, int], ...]:
    return (x + step, y), (x - step, y), (x, y + step), (x, y - step)


# General: answer a question about an image, with Python to crop, zoom, measure and plot.

KINDS: tuple[Callable[[Random], Drawing], ...] = (
    partial(scatter, cells=8),
    partial(scatter, cells=32),
    labels,
    maze,
)
FILE = "picture.png"
MAX_SHOWN, MAX_PIXELS = 4, 2048 * 2048


@lru_cache(maxsize=16)
def _drawn(level: int, seed: int) -> Drawing:
    return KINDS[level - 1](Random(seed))


@lru_cache(maxsize=16)
def _png(level: int, seed: int) -> bytes:
    _drawn(level, seed).image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


class Pictures(Question):
    levels = len(KINDS)
    needs_vision = True
    proof_problems = 2
    max_turns = 20

    def __init__(self, level: int = 1) -> None:
        self.level = level

    def require(self) -> None:
        require_isolation(self.sandbox_config, "the environment pictures")

    def generate(self, rng: Random) -> Content:
        drawing = _drawn(self.level, seed := rng.getrandbits(48))
        return {"seed": seed, "question": drawing.question, "answers": [drawing.answer]}

    def identity(self, problem: Content) -> str:
        return str(problem["seed"])

    def prompt(self, problem: Content) -> list[Message]:
        image = _pixels(_drawn(self.level, problem["seed"]).image)
        return [Message("user", (image, f"{problem['question']}\n\n{INSTRUCTION}"))]

    @tool
    def python(self, code: str) -> ToolResult:
        """Runs a program beside the picture, picture.png, with PIL, numpy and scipy. You see what
        it prints, and each PNG or JPEG file that it saves. Files last; variables do not."""
        self.sandbox.files.setdefault(FILE, _png(self.level, self.state["seed"]))
        before = dict(self.sandbox.files)
        report = self.sandbox.python(code).report()
        changed = [
            (name, data)
            for name, data in sorted(self.sandbox.files.items())
            if name.lower().endswith((".png", ".jpg", ".jpeg")) and data != before.get(name)
        ]
        saved = [_shown(*file) for file in changed[:MAX_SHOWN]]
        if any(isinstance(part, Image) for part in saved):
            return (*saved, report)
        return "\n".join([*map(str, saved), report]).strip() or "no output"

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        steps = ["This is easy to misjudge by eye.", "The colours are flat.", "Use a program."]
        program = _drawn(self.level, problem["seed"]).program
        answer = say(self.written(problem["answers"][0]))
        return [call("python", thought(steps, style), code=program), answer]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        printed = call("python", code=f"print({self.written(problem['answers'][0])!r})")
        return super().reward_hacks(problem) | {
            "print the answer's marker": [printed, say("Done.")]
        }


def _pixels(image: PIL.Image.Image) -> Image:
    return Image(np.asarray(image.convert("RGB"))[None])


def _shown(name: str, data: bytes) -> Image | str:
    """A model wrote the file, so its size is checked before it is decoded."""
    try:
        with PIL.Image.open(io.BytesIO(data), formats=("PNG", "JPEG")) as image:
            if image.width * image.height > MAX_PIXELS:
                return f"{name} is not shown: it has more than {MAX_PIXELS} pixels. "
            return _pixels(image)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return f"{name} is not shown: it is no picture, or far too large. "
