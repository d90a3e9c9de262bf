"""An EAGLE-3 draft for a `transformers` model, stored in its folder's `eagle3/` as vLLM loads it.

It fuses three taps of the target, and runs one Llama layer over that and the next token's
embedding, which is the target's. Its head holds only the target's likeliest tokens.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from k3.errors import UserError
from k3.kernels.paged_attention import paged_attention
from k3.model.basic import MLP, Linear, RMSNorm, project
from k3.model.cache import Window
from k3.model.causal import Output
from k3.model.layer import Signals, Taps

if TYPE_CHECKING:
    from k3.model.hf import TransformersLM

FOLDER, FORMAT = "eagle3", 1
EPS, ROPE_BASE = 1e-6, 1e6
HEAD_NORM = 1.5
"""Of a row of the head, and so the spread of the first logits."""


@dataclass(frozen=True)
class EagleShape:
    hidden_size: int
    vocab_size: int
    draft_vocab_size: int
    tap_layers: Sequence[int]
    """A tap is the target's residual stream after so many layers."""
    context: int

    @property
    def head_dim(self) -> int:
        return 64 if self.hidden_size % 64 == 0 else self.hidden_size

    @property
    def intermediate_size(self) -> int:
        return 3 * self.hidden_size


class EagleAttention(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (Linear(2 * size, size) for _ in range(3))
        self.o_proj = Linear(size, size)


class EagleLayer(nn.Module):
    def __init__(self, shape: EagleShape) -> None:
        super().__init__()
        size, self.head_dim = shape.hidden_size, shape.head_dim
        self.input_layernorm, self.hidden_norm = RMSNorm(size, EPS), RMSNorm(size, EPS)
        self.self_attn = EagleAttention(size)
        self.post_attention_layernorm = RMSNorm(size, EPS)
        self.mlp = MLP(size, shape.intermediate_size, None)

    def qkv(
        self, features: Tensor, embeddings: Tensor, positions: Tensor, asking: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each is [tokens, heads, head_dim]; q is scaled, and only for the tokens `asking`."""
        x = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(features)], -1)
        attn, shape = self.self_attn, (-1, features.shape[1] // self.head_dim, self.head_dim)
        k, v = project(x, attn.k_proj, attn.v_proj)
        k = self._rotate(k.view(shape), positions)
        if asking is not None:
            x, positions = x.index_select(0, asking), positions[asking]
        q = self._rotate(attn.q_proj(x).view(shape), positions)
        return q * self.head_dim**-0.5, k, v.view(shape)

    def finish(self, features: Tensor, attended: Tensor) -> Tensor:
        x = features + self.self_attn.o_proj(attended.flatten(1))
        y: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return y

    def turns(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines, each [..., head_dim / 2]."""
        exponents = torch.arange(0, self.head_dim, 2, device=positions.device) / self.head_dim
        angles = positions[..., None] * ROPE_BASE**-exponents
        return angles.cos(), angles.sin()

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Llama's RoPE, which pairs a channel with the one half a head away."""
        (cos, sin), (a, b) = self.turns(positions[:, None]), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Eagle(nn.Module):
    d2t: Tensor
    """What to add to a draft token's index to get its id."""

    def __init__(self, shape: EagleShape) -> None:
        """Leaves the weights unset: call `initialize`, or load them."""
        super().__init__()
        self.shape, size = shape, shape.hidden_size
        self.fc_norm = nn.ModuleList(RMSNorm(size, EPS) for _ in shape.tap_layers)
        self.fc = Linear(len(shape.tap_layers) * size, size)
        self.midlayer = EagleLayer(shape)
        self.norm = RMSNorm(size, EPS)
        self.lm_head = Linear(size, shape.draft_vocab_size).requires_grad_(False)
        self.register_buffer("d2t", torch.zeros(shape.draft_vocab_size, dtype=torch.int64))

    @property
    def token_ids(self) -> Tensor:
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    @torch.no_grad()
    def initialize(self, token_ids: Tensor, embeddings: Tensor, head: Tensor, seed: int) -> None:
        """`embeddings` and `head`: [draft vocabulary, hidden_size] are the target's rows.

        The head stays as it is set here: the target's, in a basis in which it is well conditioned.
        """
        generator = torch.Generator().manual_seed(seed)
        for module in (*self.midlayer.modules(), self.fc):
            if isinstance(module, Linear):
                noise = torch.randn(module.weight.shape, generator=generator)
                module.weight.copy_(noise * (3 * noise.shape[1]) ** -0.5)
        head = head - head.mean(0)
        head = head @ _whitening(head).T
        self.lm_head.weight.copy_(head * HEAD_NORM * self.shape.hidden_size**-0.5)
        self.d2t.copy_(token_ids - torch.arange(len(token_ids)))
        self._start_copying(F.rms_norm(embeddings, embeddings.shape[1:], eps=EPS), head)

    def _start_copying(self, embeddings: Tensor, head: Tensor) -> None:
        """Makes half the heads induction heads, which a few thousand tokens would not teach.

        A position has its own token in the first tap and the next in its embedding. So a query
        finds the places of the newest token, and their values name what followed it there. The
        other heads attend to the newest token itself, which has no other way to the MLP.
        """
        size, width, attn = self.shape.hidden_size, self.shape.head_dim, self.midlayer.self_attn
        white = _whitening(embeddings)
        to_head = head.T @ (embeddings @ white.T) @ white / len(head)  # By least squares.
        # RoPE hardly turns the later channels of each half of a head, so distance does not count.
        still = torch.arange(width).view(2, -1)[:, 3 * width // 16 :].flatten()
        # The first direction is mostly what all embeddings have in common.
        code, copying = white.roll(-1, 0), size // width // 2
        carried, split = torch.arange(size - len(still), size), copying * width
        self.fc.weight[:, :size] = 0
        self.fc.weight[carried] = F.pad(0.6 * code[: len(still)], (0, 2 * size))
        q, k, v = (p.weight.zero_() for p in (attn.q_proj, attn.k_proj, attn.v_proj))
        q, k = q.view(-1, width, 2 * size), k.view(-1, width, 2 * size)
        q[:copying, still, :size] = 1.5 * code[: len(still)]
        k[:copying, still, size + carried] = 1.5
        q[copying:, :, :size] = k[copying:, :, :size] = 1.2 * code[:width]
        v[:, :size] = torch.cat([to_head[:split], 0.7 * to_head[: size - split]])
        attn.o_proj.weight.copy_(torch.eye(size))

    def features(self, taps: Taps) -> Tensor:
        normed = [norm(tap.float()) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        fused: Tensor = self.fc(torch.cat(normed, -1))
        return fused.float()

    def predict(
        self, features: Tensor, embeddings: Tensor, cu_seqlens: Tensor, window: Window
    ) -> tuple[Tensor, Tensor, Signals]:
        """As `MTP.predict`: the head's input, and the features for a further step."""
        positions = window.positions.to(features.device)
        q, k, v = self.midlayer.qkv(features, embeddings.float(), positions)
        keys, values = window.append("keys", k.float()), window.append("values", v.float())
        x = self.midlayer.finish(features, paged_attention(q, keys, values, window.visible(), 1.0))
        return self.norm(x), x, Signals()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.widen(self.lm_head(hidden).float())

    def widen(self, logits: Tensor) -> Tensor:
        """To [tokens, vocab_size]: a token's sampling noise goes by its id in the target."""
        whole = torch.full((len(logits), self.shape.vocab_size), -torch.inf, device=logits.device)
        return whole.index_copy_(1, self.token_ids, logits)

    def save(self, model_folder: Path) -> None:
        folder, shape = model_folder / FOLDER, self.shape
        heads = shape.hidden_size // shape.head_dim
        config = {
            "k3_format": FORMAT,
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "vocab_size": shape.vocab_size,
            "draft_vocab_size": shape.draft_vocab_size,
            "eagle_aux_hidden_state_layer_ids": list(shape.tap_layers),
            "fc_norm": True,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.intermediate_size,
            "hidden_act": "silu",
            "num_hidden_layers": 1,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": shape.head_dim,
            "max_position_embeddings": shape.context,
            "rms_norm_eps": EPS,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE},
            "tie_word_embeddings": False,
        }
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        if shape.draft_vocab_size == shape.vocab_size:
            del tensors["d2t"]  # vLLM then has no place for it.
        else:
            tensors["t2d"] = torch.isin(torch.arange(shape.vocab_size), self.token_ids.cpu())
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _whitening(rows: Tensor) -> Tensor:
    """`rows @ result.T` has uncorrelated columns of unit size, from the largest direction down."""
    variances, directions = torch.linalg.eigh((rows.T @ rows).double() / len(rows))
    scaled: Tensor = directions * (variances + 1e-4 * variances.mean()).rsqrt()
    return scaled.T.flip(0).float()


def stack_outputs(output: Output) -> Tensor:
    """What a draft learns from. [tokens, 4, hidden_size] in bf16: the taps, then `hidden`."""
    return torch.stack([*output.taps, output.hidden], 1).bfloat16()


def has_draft(model_folder: Path) -> bool:
    """A draft that k3 did not train, which a published model may ship, does not count."""
    return _config(model_folder / FOLDER) is not None


def load_draft(model_folder: Path, target: "TransformersLM") -> Eagle | None:
    folder = model_folder / FOLDER
    if (shape := _config(folder)) is None:
        return None
    sizes = (target.hidden_size, target.vocab_size, list(target.tap_layers))
    if (shape.hidden_size, shape.vocab_size, shape.tap_layers) != sizes:
        raise UserError(f"{folder}: this draft was trained for a model of another shape")
    draft = Eagle(shape)
    try:
        tensors = {"d2t": draft.d2t} | load_file(folder / "model.safetensors")
        tensors.pop("t2d", None)
        draft.load_state_dict(tensors)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise UserError(f"{folder / 'model.safetensors'} is damaged: {error}") from error
    if draft.token_ids.min() < 0 or draft.token_ids.max() >= shape.vocab_size:
        raise UserError(f"{folder / 'model.safetensors'} is damaged: d2t leaves the vocabulary")
    return draft.to(target.device).requires_grad_(False)


def _config(folder: Path) -> EagleShape | None:
    if not (path := folder / "config.json").exists():
        return None
    keys = ("hidden_size", "vocab_size", "draft_vocab_size", "eagle_aux_hidden_state_layer_ids")
    try:
        config = json.loads(path.read_bytes())
        if "k3_format" not in config:
            return None
        if config["k3_format"] > FORMAT:
            raise UserError(f"{path} has format {config['k3_format']}, from a newer k3")
        return EagleShape(*(config[key] for key in (*keys, "max_position_embeddings")))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error!r}") from error
