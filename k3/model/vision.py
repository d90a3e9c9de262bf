"""MoonViT-V2: images and clips at their own resolution, turned into the text model's tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from k3.chat.images import MAX_FRAMES, MERGE, PATCH
from k3.config.model import VisionConfig
from k3.errors import UserError
from k3.records.batch import Grid

WAVELENGTH = 10_000.0
NORM_EPS = torch.finfo(torch.float32).eps


class VisionTower(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.patch_embed = PatchEmbedding(config)
        self.encoder = Encoder(config)

    def forward(self, pixel_values: Tensor, grid_thws: Sequence[Grid]) -> Tensor:
        """pixel_values: [patches, 3, 14, 14], image after image -> [tokens, 4 * width]."""
        _check(pixel_values, grid_thws)
        images = torch.split(pixel_values, [math.prod(grid) for grid in grid_thws])

        # Images of one size form a dense batch, which needs neither padding nor a mask.
        alike: dict[Grid, list[int]] = defaultdict(list)
        for index, (frames, rows, cols) in enumerate(grid_thws):
            alike[frames, rows, cols].append(index)

        tokens: dict[int, Tensor] = {}
        for grid, indices in alike.items():
            x = self.patch_embed(torch.stack([images[index] for index in indices]), grid)
            tokens.update(zip(indices, _merge(self.encoder(x, grid), grid), strict=True))
        return torch.cat([tokens[index] for index in range(len(images))])


class Projector(nn.Module):
    def __init__(self, config: VisionConfig, text_width: int) -> None:
        super().__init__()
        merged = MERGE * MERGE * config.width
        self.proj = nn.Sequential(
            nn.Linear(merged, merged, bias=False),
            nn.GELU(),
            nn.Linear(merged, text_width, bias=False),
        )
        self.post_norm = nn.RMSNorm(text_width, config.projector_eps)

    def forward(self, x: Tensor) -> Tensor:
        """x: [tokens, 4 * width] -> [tokens, text_width]."""
        features: Tensor = self.post_norm(self.proj(x).to(self.post_norm.weight.dtype))
        return features


class PatchEmbedding(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, config.width, PATCH, stride=PATCH, bias=False)
        self.pos_emb = PositionTable(config)

    def forward(self, patches: Tensor, grid: Grid) -> Tensor:
        """patches: [images, patches, 3, 14, 14] -> [images, patches, width]."""
        # A kernel as large as its input is a matrix product, which is faster than a convolution.
        weight = self.proj.weight.flatten(1)
        positions: Tensor = self.pos_emb(grid)
        return F.linear(patches.flatten(2).to(weight.dtype), weight) + positions


class PositionTable(nn.Module):
    """A learned table, stretched to each image; the frames of a clip add fixed sinusoids."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(*config.positions, config.width))

    def forward(self, grid: Grid) -> Tensor:
        """Returns [frames * rows * cols, width]."""
        frames, rows, cols = grid
        table = F.interpolate(self.weight.permute(2, 0, 1)[None], (rows, cols), mode="bilinear")
        space: Tensor = table[0].flatten(1).T
        if frames == 1:
            return space
        angles = _angles(frames, space.shape[1] // 2, space.device)
        time = torch.cat([angles.sin(), angles.cos()], dim=-1).to(space.dtype)
        return (time[:, None] + space).flatten(0, 1)


class Encoder(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.head_dim = config.qkv_width // config.heads
        self.blocks = nn.ModuleList(VisionBlock(config) for _ in range(config.layers))
        self.final_layernorm = nn.RMSNorm(config.width, NORM_EPS)

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        """x: [images, patches, width]."""
        turns = _turns(grid, self.head_dim, x.device)
        for block in self.blocks:
            x = block(x, turns)
        y: Tensor = self.final_layernorm(x)
        return y


class VisionBlock(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.norm0 = nn.RMSNorm(config.width, NORM_EPS)
        self.wqkv = nn.Linear(config.width, 3 * config.qkv_width, bias=False)
        self.wo = nn.Linear(config.qkv_width, config.width, bias=False)
        self.norm1 = nn.RMSNorm(config.width, NORM_EPS)
        self.mlp = nn.ModuleDict(
            {
                "fc0": nn.Linear(config.width, config.hidden, bias=False),
                "fc1": nn.Linear(config.hidden, config.width, bias=False),
            }
        )

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        """x: [images, patches, width]; turns: [patches, head_dim / 2], complex."""
        qkv = self.wqkv(self.norm0(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(_rotate(q, turns), _rotate(k, turns), v)
        x = x + self.wo(attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.mlp["fc0"](self.norm1(x)), approximate="tanh")
        y: Tensor = x + self.mlp["fc1"](hidden)
        return y


def _angles(positions: int, frequencies: int, device: torch.device) -> Tensor:
    """Returns [positions, frequencies]: position · 10000^(−i / frequencies)."""
    rates = WAVELENGTH ** -(torch.arange(frequencies, device=device) / frequencies)
    return torch.arange(positions, device=device)[:, None] * rates


def _turns(grid: Grid, head_dim: int, device: torch.device) -> Tensor:
    """Returns [patches, head_dim / 2]: even pairs of channels turn by column, odd ones by row."""
    frames, rows, cols = grid
    by_column = _angles(cols, head_dim // 4, device).expand(rows, -1, -1)
    by_row = _angles(rows, head_dim // 4, device)[:, None].expand(-1, cols, -1)
    angles = torch.stack([by_column, by_row], dim=-1).reshape(rows * cols, -1).repeat(frames, 1)
    return torch.polar(torch.ones_like(angles), angles)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """x: [images, heads, patches, head_dim]."""
    pairs = torch.view_as_complex(torch.unflatten(x.float(), -1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


def _merge(x: Tensor, grid: Grid) -> Tensor:
    """Averages the frames and joins each 2 × 2 square.

    x: [images, patches, width] -> [images, rows * cols / 4, 4 * width].
    """
    frames, rows, cols = grid
    squares = x.reshape(len(x), frames, rows // MERGE, MERGE, cols // MERGE, MERGE, -1).mean(1)
    return squares.transpose(2, 3).flatten(3).flatten(1, 2)


def _check(pixel_values: Tensor, grid_thws: Sequence[Grid]) -> None:
    for index, (frames, rows, cols) in enumerate(grid_thws):
        if not 1 <= frames <= MAX_FRAMES or min(rows, cols) < 1 or rows % MERGE or cols % MERGE:
            raise UserError(
                f"grid_thws[{index}] is {(frames, rows, cols)}: an image has 1 to {MAX_FRAMES} "
                "frames, and a positive, even number of rows and of columns"
            )
    expected = [sum(map(math.prod, grid_thws)), 3, PATCH, PATCH]
    if list(pixel_values.shape) != expected:
        raise UserError(
            f"pixel_values has shape {list(pixel_values.shape)}; grid_thws implies {expected}"
        )
