"""Image files to frames, and frames to the patches that the vision tower reads."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageOps, UnidentifiedImageError

from k3.errors import UserError
from k3.records.message import Image

PATCH = 14
MERGE = 2
MAX_PATCHES = 65_536
MAX_PATCHES_A_SIDE = 512
MAX_FRAMES = 4
MAX_PIXELS = 64_000_000
"""Of one frame in a file. A few kilobytes can claim to hold gigabytes."""

# Pillow knows many more, and reads some of them by starting other programs.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")


def token_count(image: Image) -> int:
    """Frames are averaged after the tower, so a clip costs as many tokens as a still."""
    rows, columns = _grid(*_scaled_size(image))
    return rows * columns // MERGE**2


def patchify(image: Image) -> tuple[NDArray[np.float32], tuple[int, int, int]]:
    """`pixel_values: [frames · rows · columns, 3, 14, 14]` in −1…1, and those three counts."""
    height, width = _scaled_size(image)
    frames, (rows, columns) = len(image.frames), _grid(height, width)
    canvas = np.zeros((frames, rows * PATCH, columns * PATCH, 3), np.uint8)
    for index, frame in enumerate(image.frames):
        canvas[index, :height, :width] = _opaque(_resized(frame, height, width))
    patches = canvas.reshape(frames, rows, PATCH, columns, PATCH, 3).transpose(0, 1, 3, 5, 2, 4)
    pixels = patches.reshape(-1, 3, PATCH, PATCH).astype(np.float32, order="C")
    pixels /= 127.5
    pixels -= 1
    return pixels, (frames, rows, columns)


def read_image(source: Path | str | bytes, max_tokens: int | None = None) -> Image:
    """An upright still, or up to four evenly spaced frames of an animation.

    With `max_tokens`, it is scaled down until its frames together cover no more.
    """
    with _opened(source) as opened:
        return Image(_read_frames(opened, _fitted(opened, max_tokens)))


def blank_image(source: bytes, max_tokens: int) -> tuple[Image, int]:
    """By the header alone: a blank that costs what `read_image`'s would, and the file's pixels."""
    with _opened(source) as opened:
        width, height = _fitted(opened, max_tokens)
        length = _length(opened)
        blank = Image(np.broadcast_to(np.uint8(0), (min(length, MAX_FRAMES), height, width, 3)))
        return blank, opened.width * opened.height * length


def png_bytes(image: Image) -> bytes:
    """Lossless, and animated for a clip."""
    first, *rest = map(PIL.Image.fromarray, image.frames)
    file = io.BytesIO()
    first.save(file, "PNG", save_all=bool(rest), append_images=rest)
    return file.getvalue()


@contextmanager
def _opened(source: Path | str | bytes) -> Iterator[PIL.Image.Image]:
    name = "image" if isinstance(source, bytes) else str(source)
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with PIL.Image.open(file, formats=_FORMATS) as opened:
            yield opened
    except UnidentifiedImageError:
        raise UserError(f"{name}: not in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # A damaged file makes Pillow raise a dozen unrelated types.
        raise UserError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _length(opened: PIL.Image.Image) -> int:
    # The further frames of a JPEG or a TIFF are previews and pages, not moments.
    return getattr(opened, "n_frames", 1) if opened.format in ("GIF", "PNG", "WEBP") else 1


def _fitted(opened: PIL.Image.Image, max_tokens: int | None) -> tuple[int, int]:
    """Width and height, before the image is turned upright."""
    width, height = opened.size
    if max_tokens is not None:
        most = max(1, max_tokens // min(_length(opened), MAX_FRAMES))
        while math.prod(_grid(height, width)) > most * MERGE**2:
            scale = min(0.98, math.sqrt(most / (width * height)) * PATCH * MERGE)
            width, height = max(1, int(width * scale)), max(1, int(height * scale))
    return width, height


def _read_frames(opened: PIL.Image.Image, size: tuple[int, int]) -> NDArray[np.uint8]:
    length, whole, frames = _length(opened), size == opened.size, []
    for index in np.linspace(0, length - 1, min(length, MAX_FRAMES)).round():
        opened.seek(int(index))
        if opened.width * opened.height > MAX_PIXELS:
            raise ValueError(f"{opened.width}x{opened.height} is more than {MAX_PIXELS:,} pixels")
        frame = ImageOps.exif_transpose(opened if whole else _shrunk(opened, size))
        if frame.mode.startswith("I;16"):  # Pillow's conversion would clip at 255.
            frame = PIL.Image.fromarray((np.asarray(frame) >> 8).astype(np.uint8))
        frames.append(np.asarray(frame.convert("RGBA")))
    clip = np.stack(frames)
    return clip if (clip[..., 3] < 255).any() else np.ascontiguousarray(clip[..., :3])


def _shrunk(opened: PIL.Image.Image, size: tuple[int, int]) -> PIL.Image.Image:
    """With no copy at full size, where its mode allows; a JPEG is not even decoded at it."""
    opened.draft(None, size)
    exif = opened.getexif().tobytes()
    # Pillow resizes these by leaving pixels out, so they first go only part of the way.
    if opened.mode in ("1", "P"):
        opened = opened.resize((min(opened.width, 3 * size[0]), min(opened.height, 3 * size[1])))
        opened = opened.convert("RGBA")
    gap = None if opened.mode.startswith("I;16") else 2.0
    small = opened.resize(size, PIL.Image.Resampling.BICUBIC, reducing_gap=gap)
    small.info["exif"] = exif
    return small


def _scaled_size(image: Image) -> tuple[int, int]:
    shape, dtype = image.frames.shape, image.frames.dtype
    if len(shape) != 4 or 0 in shape or shape[3] not in (3, 4) or dtype != np.uint8:
        raise UserError(
            f"image: expected uint8 [frames, height, width, 3 or 4], got {dtype} {list(shape)}"
        )
    frames, height, width, _ = shape
    if frames > MAX_FRAMES:
        raise UserError(f"image: a clip has at most {MAX_FRAMES} frames, got {frames}")
    patches = max(1, height // PATCH) * max(1, width // PATCH)
    longest = MAX_PATCHES_A_SIDE * PATCH
    scale = min(1.0, math.sqrt(MAX_PATCHES / patches), longest / max(height, width))
    return max(1, int(height * scale)), max(1, int(width * scale))


def _grid(height: int, width: int) -> tuple[int, int]:
    square = PATCH * MERGE
    return math.ceil(height / square) * MERGE, math.ceil(width / square) * MERGE


def _resized(frame: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    if frame.shape[:2] == (height, width):
        return frame
    return np.asarray(
        PIL.Image.fromarray(frame).resize((width, height), PIL.Image.Resampling.BICUBIC)
    )


def _opaque(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Transparent parts show a chessboard, so that the model can tell them from any colour."""
    height, width, channels = frame.shape
    if channels == 3:
        return frame
    dark = (np.arange(height)[:, None] // 8 + np.arange(width) // 8) % 2
    board = np.where(dark, np.float32(180), np.float32(255))[..., None]
    alpha = frame[..., 3:].astype(np.float32) / 255
    blended: NDArray[np.floating] = alpha * frame[..., :3] + (1 - alpha) * board
    return blended.astype(np.uint8)
