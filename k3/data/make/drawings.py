"""Pictures rendered from code, captioned with that code or with the coordinates of their parts."""

import io
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple", "black", "brown", "cyan")
SIDES = (56, 84, 112)

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Drawing:
    code: str
    """Python for Pillow, which leaves the picture in `image`."""
    boxes: dict[str, Box]
    """Each part's left, top, right and bottom pixel, by its description."""

    def render(self) -> Image.Image:
        """The caption itself is run, so the two cannot disagree. It holds nothing of a user's."""
        names = {"Image": Image, "ImageDraw": ImageDraw}
        exec(self.code, names)
        image = names["image"]
        assert isinstance(image, Image.Image)
        return image


def drawing(rng: Random) -> Drawing:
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
    return Drawing("\n".join(lines), boxes)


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
