import pytest
import torch

from k3.config.model import VisionConfig
from k3.errors import UserError
from k3.model.initialize import initialize
from k3.model.vision import Projector, VisionTower

CONFIG = VisionConfig(layers=2, width=16, heads=2, qkv_width=24, hidden=32, positions=(4, 4))
GRIDS = [(1, 2, 2), (1, 4, 6), (1, 2, 2), (3, 2, 4), (1, 4, 6)]


@pytest.fixture
def tower():
    tower = VisionTower(CONFIG)
    initialize(tower, 0)
    return tower


def pictures(grids):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(t * h * w, 3, 14, 14, generator=generator) for t, h, w in grids]


def test_packed_pictures_equal_each_picture_alone(tower):
    pixels = pictures(GRIDS)
    alone = [tower(picture, [grid]) for picture, grid in zip(pixels, GRIDS, strict=True)]
    assert [len(tokens) for tokens in alone] == [1, 6, 1, 2, 6]
    torch.testing.assert_close(tower(torch.cat(pixels), GRIDS), torch.cat(alone))


def test_the_order_of_a_clips_frames_matters(tower):
    (clip,) = pictures([(2, 2, 2)])
    assert (tower(clip, [(2, 2, 2)]) - tower(clip.roll(4, 0), [(2, 2, 2)])).abs().max() > 0.01


@pytest.mark.parametrize("bf16", [False, True])
def test_every_parameter_learns(tower, bf16):
    projector = Projector(CONFIG, 8)
    with torch.autocast("cpu", enabled=bf16):
        projector(tower(torch.cat(pictures(GRIDS)), GRIDS))[:, 0].sum().backward()
    for name, parameter in [*tower.named_parameters(), *projector.named_parameters()]:
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


@pytest.mark.parametrize(
    ("grid", "message"),
    [((1, 1, 4), r"grid_thws\[0\]"), ((5, 2, 2), "1 to 4 frames"), ((1, 2, 4), r"implies \[8, 3")],
)
def test_a_grid_that_does_not_fit_is_named(tower, grid, message):
    with pytest.raises(UserError, match=message):
        tower(torch.zeros(4, 3, 14, 14), [grid])
