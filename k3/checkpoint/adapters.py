"""A published model's LoRA adapters: kept beside its merged weights, and exported for PEFT."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from k3.checkpoint import schema, shards
from k3.model.hf_weights import Matrix

FOLDER = "lora"
SETTINGS, WEIGHTS = f"{FOLDER}/adapters.json", f"{FOLDER}/adapters.safetensors"
"""In a subfolder and under names of their own, or `transformers` would add them a second time."""


class _Settings(BaseModel):
    version: Literal[1] = 1
    rank: PositiveInt
    scale: PositiveFloat


@dataclass(frozen=True)
class Adapters:
    """W + scale · B A, by the matrix's name. A: [..., rank, in], B: [..., out, rank]."""

    factors: dict[str, tuple[Tensor, Tensor]]
    rank: int
    scale: float


def save(matrices: Sequence[Matrix], folder: Path) -> None:
    own = {m.name: e.adapter for m in matrices if (e := m.effective) and e.adapter}
    if not own:
        return
    tensors = {f"{name}.{key}": t for name in own for key, t in own[name].state_dict().items()}
    shards.write_file(tensors, folder / WEIGHTS)
    first = next(iter(own.values()))
    settings = _Settings(rank=first.lora_b.shape[-1], scale=first.scale)
    (folder / SETTINGS).write_text(settings.model_dump_json() + "\n")


def read(folder: Path) -> Adapters:
    path = folder / SETTINGS
    settings = schema.check(_Settings, schema.parse(schema.read_bytes(path), path), path)
    stored = shards.scan_file(folder / WEIGHTS)
    names = sorted({name.rpartition(".")[0] for name in stored})
    factors = {n: (stored[f"{n}.lora_a"].read(), stored[f"{n}.lora_b"].read()) for n in names}
    return Adapters(factors, settings.rank, settings.scale)


def summed(stages: Sequence[Adapters]) -> Adapters:
    """One set that does what all do together: their ranks add up."""
    rank, scale, factors = sum(own.rank for own in stages), stages[0].scale, {}
    for name in sorted({name for own in stages for name in own.factors}):
        having = [(*own.factors[name], own.scale / scale) for own in stages if name in own.factors]
        a = torch.cat([a for a, _, _ in having], -2)
        b = torch.cat([b * factor for _, b, factor in having], -1)
        lacking = rank - b.shape[-1]
        factors[name] = F.pad(a, (0, 0, 0, lacking)), F.pad(b, (0, lacking))
    return Adapters(factors, rank, scale)


def write_peft(
    adapters: Adapters,
    matrices: Sequence[Matrix],
    folder: Path,
    base: str | None = None,
    revision: str | None = None,
) -> None:
    """What `PeftModel.from_pretrained` loads. `matrices` are the model's, in its order."""
    adapted = [matrix for matrix in matrices if matrix.name in adapters.factors]
    fused = [matrix for matrix in adapted if len(matrix.shape) == 3]
    modules, tensors = [], {}
    for matrix in adapted:
        (a, b), module = adapters.factors[matrix.name], matrix.name.rpartition(".")[0]
        if matrix in fused:
            # PEFT wraps the experts once for each of their stacks, the first innermost.
            later = [m for m in fused[fused.index(matrix) + 1 :] if m.owner is matrix.owner]
            module += ".base_layer" * len(later)
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        else:
            modules.append(module)
        tensors[f"base_model.model.{module}.lora_A.weight"] = a
        tensors[f"base_model.model.{module}.lora_B.weight"] = b
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": adapters.rank,
        "lora_alpha": adapters.scale * adapters.rank,
        "target_modules": modules,
        "target_parameters": [matrix.name for matrix in fused] or None,
        "fan_in_fan_out": any(m.transposed for m in adapted if m not in fused),
    }
    shards.write_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
