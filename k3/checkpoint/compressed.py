"""Four-bit folders in the format of `compressed-tensors`, which `transformers` and vLLM load."""

import json
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from torch import Tensor, nn

from k3.checkpoint import hub, shards
from k3.errors import UserError
from k3.model import eagle
from k3.model.awq import Grid, group_size
from k3.model.hf import TransformersLM
from k3.model.mx import pack_mxfp4
from k3.model.parallel.mesh import RankGroup

Pack = Callable[[str, Tensor], Mapping[str, Tensor]]
"""From a weight and its name to the tensors that its module stores instead."""


def save_awq(model: TransformersLM, grids: Mapping[str, Grid], source: Path, folder: Path) -> None:
    """The model's weights lie on `grids` already. What is not packed is stored as bf16."""
    layout: dict[str, Any] = {"strategy": "group", "group_size": group_size(model.matrices)}
    weights = QuantizationArgs(num_bits=4, symmetric=False, **layout)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format="pack-quantized")

    def pack(name: str, weight: Tensor) -> Mapping[str, Tensor]:
        scale, zero = grids[name].scale[..., 0], grids[name].zero[..., 0].to(torch.int8)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        packed: dict[str, Tensor] = PackedQuantizationCompressor.compress(state, scheme)
        return packed

    _save(model, grids.keys(), pack, scheme, torch.bfloat16, source, folder)


def save_mxfp4(model: TransformersLM, source: Path, folder: Path) -> None:
    """Every weight keeps its value."""
    for matrix in model.rounded_matrices:
        if not isinstance(matrix.owner, nn.Linear):
            raise UserError(
                f"compressed-tensors packs plain linear layers, and {matrix.name} is none; "
                "use `--format gguf` or `--format hf`"
            )
    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    scheme.format = "mxfp4-pack-quantized"

    def pack(_: str, weight: Tensor) -> Mapping[str, Tensor]:
        return dict(zip(("weight_packed", "weight_scale"), pack_mxfp4(weight), strict=True))

    names = {matrix.name for matrix in model.rounded_matrices}
    _save(model, names, pack, scheme, torch.float32, source, folder)


def _save(
    model: TransformersLM,
    packed: Collection[str],
    pack: Pack,
    scheme: QuantizationScheme,
    dtype: torch.dtype,
    source: Path,
    folder: Path,
) -> None:
    module = model.module

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, weight in model.plain_weights():
            if name in packed:
                owner = name.removesuffix("weight")
                yield from ((owner + key, part) for key, part in pack(name, weight).items())
            elif name not in module.all_tied_weights_keys:
                yield name, weight

    stored = ((name, t.to(dtype) if t.is_floating_point() else t) for name, t in tensors())
    shards.write(stored, folder, 5e9, RankGroup())
    linear = (name for name, part in module.named_modules() if isinstance(part, nn.Linear))
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=scheme.format,
        quantization_status="compressed",
        ignore=[name for name in linear if f"{name}.weight" not in packed],
    )
    options = hub.read_options(source)
    for key in ("k3", "torch_dtype"):
        options.pop(key, None)
    options["dtype"] = str(dtype).removeprefix("torch.")
    options["quantization_config"] = config.model_dump(mode="json")
    (folder / hub.CONFIG).write_text(json.dumps(options, indent=2, sort_keys=True) + "\n")
    if model.draft:
        shutil.copytree(source / eagle.FOLDER, folder / eagle.FOLDER, copy_function=shutil.copyfile)
