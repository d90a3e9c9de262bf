"""An EAGLE-3 draft for a `transformers` model, stored in its folder's `eagle3/` as vLLM loads it.

It fuses three taps of the target, and runs one Llama layer over that and the next token's
embedding, which is the target's. Its head holds only the target's likeliest tokens.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from k3.errors import UserError
from k3.kernels.paged_attention import paged_attention
from k3.model.basic import MLP, Linear, RMSNorm, project
from k3.model.cache import Window
from k3.model.causal import CausalLM
from k3.model.layer import Signals, Taps

FOLDER, FORMAT = "eagle3", 1
EPS, ROPE_BASE = 1e-6, 10_000.0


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

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Llama's RoPE, which pairs a channel with the one half a head away."""
        exponents = torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim
        angles = positions[:, None, None] * ROPE_BASE**-exponents
        cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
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
    def initialize(self, token_ids: Tensor, head_rows: Tensor, seed: int) -> None:
        """`head_rows`: [draft vocabulary, hidden_size] are the target's, and stay as they are."""
        generator, size = torch.Generator().manual_seed(seed), self.shape.hidden_size
        for module in (*self.midlayer.modules(), self.fc):
            if isinstance(module, Linear):
                noise = torch.randn(module.weight.shape, generator=generator)
                module.weight.copy_(noise * (3 * noise.shape[1]) ** -0.5)
        # The new token reaches the MLP only through attention, so that starts by passing it on:
        # a query matches its own key, and the value is the embedding.
        attn = self.midlayer.self_attn
        attn.k_proj.weight.copy_(attn.q_proj.weight.mul_(3**0.5))
        attn.v_proj.weight.copy_(torch.eye(size, 2 * size))
        attn.o_proj.weight.copy_(torch.eye(size))
        rows = head_rows.float() - head_rows.float().mean(0)
        self.lm_head.weight.copy_(rows * 2 / rows.norm(dim=1).mean())
        self.d2t.copy_(token_ids.cpu() - torch.arange(len(token_ids)))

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
        """[tokens, vocab_size]: a token's sampling noise goes by its id in the target."""
        whole = torch.full((len(hidden), self.shape.vocab_size), -torch.inf, device=hidden.device)
        return whole.index_copy_(1, self.token_ids, self.lm_head(hidden).float())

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
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def has_draft(model_folder: Path) -> bool:
    """A draft that k3 did not train, which a published model may ship, does not count."""
    return _config(model_folder / FOLDER) is not None


def load_draft(model_folder: Path, target: CausalLM) -> Eagle | None:
    folder = model_folder / FOLDER
    if (shape := _config(folder)) is None:
        return None
    sizes = (target.hidden_size, target.vocab_size, 3)
    if (shape.hidden_size, shape.vocab_size, len(shape.tap_layers)) != sizes:
        raise UserError(f"{folder}: this draft was trained for a model of another shape")
    draft = Eagle(shape)
    try:
        draft.load_state_dict({"d2t": draft.d2t} | load_file(folder / "model.safetensors"))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise UserError(f"{folder / 'model.safetensors'} is damaged: {error}") from error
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
