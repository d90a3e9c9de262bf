import io
import random
from itertools import product

import numpy as np
import PIL.Image
import pytest

from k3.chat.images import patchify, read_image, token_count
from k3.errors import UserError
from k3.records.message import Image


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def canvas(image):
    """The patches laid side by side again, as `[frames, height, width, 3]` in 0…255."""
    pixels, (frames, rows, columns) = patchify(image)
    assert pixels.dtype == np.float32
    laid = np.empty((frames, rows * 14, columns * 14, 3))
    places = product(range(frames), range(0, rows * 14, 14), range(0, columns * 14, 14))
    for patch, (frame, top, left) in zip(pixels, places, strict=True):
        laid[frame, top : top + 14, left : left + 14] = np.moveaxis(patch, 0, -1)
    return (laid + 1) / 2 * 255


def encoded(image, kind, **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def test_patches_go_by_frame_row_and_column_with_black_padding():
    frames = noise(2, 30, 57, 3)
    padded = np.pad(frames, [(0, 0), (0, 56 - 30), (0, 84 - 57), (0, 0)])
    np.testing.assert_allclose(canvas(Image(frames)), padded, atol=1e-3)


def test_transparent_parts_lie_over_a_chessboard():
    frames = np.zeros((1, 20, 20, 4), np.uint8)
    frames[0, 1, 1], frames[0, 2, 9] = (10, 20, 30, 255), (100, 100, 100, 64)
    [laid] = canvas(Image(frames)).round()

    assert laid[0, :22, 0].tolist() == [255] * 8 + [180] * 8 + [255] * 4 + [0] * 2
    assert laid[8, :22, 0].tolist() == [180] * 8 + [255] * 8 + [180] * 4 + [0] * 2
    assert laid[1, 1].tolist() == [10, 20, 30]
    assert laid[2, 9, 0] == (100 * 64 + 180 * 191) // 255


def test_long_image_is_scaled_bicubically_to_512_patches():
    frames = noise(1, 56, 14_336, 3)
    half = PIL.Image.fromarray(frames[0]).resize((7168, 28), PIL.Image.Resampling.BICUBIC)
    np.testing.assert_allclose(canvas(Image(frames))[0], np.asarray(half), atol=1e-3)


@pytest.mark.parametrize(
    ("frames", "height", "width", "tokens"),
    [
        (1, 1, 1, 1),
        (1, 28, 29, 2),
        (4, 480, 640, 18 * 23),
        (1, 3584, 3584, 128 * 128),
        (1, 7168, 7168, 128 * 128),
        (1, 100_000, 1, 256),
    ],
)
def test_token_is_a_square_of_28_pixels_after_scaling(frames, height, width, tokens):
    image = Image(np.broadcast_to(np.uint8(0), (frames, height, width, 3)))
    assert token_count(image) == tokens


@pytest.mark.parametrize(
    "frames",
    [
        noise(8, 8, 3),
        noise(1, 8, 8, 1),
        noise(1, 0, 8, 3),
        noise(5, 8, 8, 3),
        np.ones((1, 8, 8, 3)),
    ],
)
def test_frames_of_the_wrong_shape_or_type_are_refused(frames):
    with pytest.raises(UserError, match=r"^image: "):
        patchify(Image(frames))


def test_photograph_is_turned_upright(tmp_path):
    stored, exif = noise(2, 3, 3), PIL.Image.Exif()
    exif[0x0112] = 6  # Turn a quarter clockwise to view.
    PIL.Image.fromarray(stored).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(
        read_image(tmp_path / "turned.png").frames, [np.rot90(stored, -1)]
    )


@pytest.mark.parametrize(
    ("mode", "colour", "pixel"),
    [
        ("L", 7, [7, 7, 7]),
        ("I;16", 0x8000, [128, 128, 128]),
        ("LA", (7, 9), [7, 7, 7, 9]),
        ("RGBA", (1, 2, 3, 255), [1, 2, 3]),
    ],
)
def test_any_mode_becomes_rgb_with_alpha_only_if_it_is_used(mode, colour, pixel):
    image = read_image(encoded(PIL.Image.new(mode, (1, 1), colour), "PNG"))
    assert image.frames.tolist() == [[[pixel]]]


@pytest.mark.parametrize(("length", "kept"), [(2, [0, 1]), (10, [0, 3, 6, 9])])
@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_animation_becomes_a_clip_of_evenly_spaced_frames(kind, length, kept):
    first, *rest = (PIL.Image.new("RGB", (4, 4), (20 * index, 0, 0)) for index in range(length))
    image = read_image(encoded(first, kind, save_all=True, append_images=rest, lossless=True))
    assert (image.frames[:, 0, 0, 0] / 20).tolist() == kept


def test_oversized_image_is_refused_before_it_is_decoded():
    header = encoded(PIL.Image.new("1", (8001, 8000)), "PNG")[:100]
    with pytest.raises(UserError, match="8001x8000 is more than 64,000,000 pixels"):
        read_image(header)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not in one of the formats PNG, "),
        (encoded(PIL.Image.fromarray(noise(32, 32, 3)), "PNG")[:500], "truncated"),
    ],
    ids=["missing", "foreign", "truncated"],
)
def test_bad_file_is_refused_by_name(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(UserError, match=rf"bad\.png: .*{cause}"):
        read_image(tmp_path / "bad.png")


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_damaged_animation_is_read_or_refused_but_never_crashes(kind):
    first, *rest = map(PIL.Image.fromarray, noise(3, 4, 4, 3))
    whole = encoded(first, kind, save_all=True, append_images=rest)
    refused = 0
    for length in random.Random(0).sample(range(len(whole)), 100):
        try:
            assert read_image(whole[:length]).frames.shape[1:3] == (4, 4)
        except UserError:
            refused += 1
    assert refused > 50
