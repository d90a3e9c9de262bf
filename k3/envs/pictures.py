"""General: answer a question about a picture, with Python to crop, zoom, measure and plot."""

import io
from collections.abc import Callable
from functools import lru_cache, partial
from random import Random

import numpy as np
from PIL import Image

from k3.envs import drawings
from k3.envs.answers import INSTRUCTION, Question, thought
from k3.envs.env import Content, Style
from k3.envs.toolbox import Result, tool
from k3.envs.turns import call, say
from k3.records.message import Message, Picture
from k3.sandbox import require_isolation

KINDS: tuple[Callable[[Random], drawings.Drawing], ...] = (
    partial(drawings.scatter, cells=8),
    partial(drawings.scatter, cells=32),
    drawings.labels,
    drawings.maze,
)
FILE = "picture.png"
MAX_SHOWN, MAX_PIXELS = 4, 2048 * 2048


@lru_cache(maxsize=16)
def _drawn(level: int, seed: int) -> drawings.Drawing:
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
        picture = _picture(_drawn(self.level, problem["seed"]).image)
        return [Message("user", (picture, f"{problem['question']}\n\n{INSTRUCTION}"))]

    @tool
    def python(self, code: str) -> Result:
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
        if any(isinstance(part, Picture) for part in saved):
            return (*saved, report)
        return "\n".join([*map(str, saved), report]).strip() or "no output"

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        steps = ["This is easy to misjudge by eye.", "The colours are flat.", "Use a program."]
        program = _drawn(self.level, problem["seed"]).program
        answer = say(self.written(problem["answers"][0]))
        return [call("python", thought(steps, style), code=program), answer]

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        printed = call("python", code=f"print({self.written(problem['answers'][0])!r})")
        return super().shortcuts(problem) | {"print the answer's marker": [printed, say("Done.")]}


def _picture(image: Image.Image) -> Picture:
    return Picture(np.asarray(image.convert("RGB"))[None])


def _shown(name: str, data: bytes) -> Picture | str:
    """A model wrote the file, so its size is checked before it is decoded."""
    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG")) as image:
            if image.width * image.height > MAX_PIXELS:
                return f"{name} is not shown: it has more than {MAX_PIXELS} pixels. "
            return _picture(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return f"{name} is not shown: it is no picture, or far too large. "
