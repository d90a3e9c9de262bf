"""Which official tensor holds which of the model's weights.

Weights travel as a stream of parts: a whole tensor, or one expert's slice of a stacked one.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from k3.checkpoint.description import Description
from k3.config.model import ModelConfig
from k3.model import K3
from k3.model.packed import pack_experts
from k3.quant import pack_mxfp4, unpack_mxfp4

FUSION = "mtp.fuse.weight"
FUSION_FILE = "draft/fusion.safetensors"
"""In a subfolder: other tools know no fusion, and may read every safetensors file at the top."""


class Part(NamedTuple):
    name: str
    """In the model's state."""
    expert: int | None = None

    def of(self, state: dict[str, Tensor]) -> Tensor:
        return state[self.name] if self.expert is None else state[self.name][self.expert]

    def moved(self, experts: int) -> "Part":
        """Between a rank's count of the experts and the model's."""
        return self if self.expert is None else Part(self.name, self.expert + experts)

    def with_suffix(self, suffix: str) -> "Part":
        return Part(f"{self.name.rpartition('.')[0]}.{suffix}", self.expert)

    def official(self, config: ModelConfig) -> str:
        name = self.name
        if name == FUSION or name.startswith(("vision_tower.", "mm_projector.")):
            return name
        if name.startswith("mtp."):
            name = f"layers.{config.layers}.{name.removeprefix('mtp.')}"
        if self.expert is not None:
            name = name.replace(".experts.", f".experts.{self.expert}.")
        if not name.startswith("lm_head."):
            name = f"model.{name}"
        return f"language_model.{name}" if config.vision else name


Stream = Iterable[tuple[Part, Tensor]]


def skeleton(description: Description, *, packed: bool) -> K3:
    """The model on the meta device."""
    with torch.device("meta"):
        model = K3(description.model)
        if model.mtp and description.settings.draft_fusion:
            model.mtp.add_fusion()
    if packed:
        pack_experts(model)
    return model


def parts(state: dict[str, Tensor]) -> Iterator[Part]:
    """In the model's order; a packed matrix is followed by its scales."""
    for name, tensor in state.items():
        if ".experts." not in name:
            yield Part(name)
        elif not name.endswith("weight_scale"):
            for expert in range(len(tensor)):
                yield (part := Part(name, expert))
                if name.endswith("weight_packed"):
                    yield part.with_suffix("weight_scale")


def recode(stream: Stream, *, packed: bool) -> Stream:
    """Packs or unpacks the routed experts, wherever they are not yet as asked."""
    remaining = iter(stream)
    for part, tensor in remaining:
        if packed and part.expert is not None and part.name.endswith(".weight"):
            codes, scale = pack_mxfp4(tensor)
            yield part.with_suffix("weight_packed"), codes
            yield part.with_suffix("weight_scale"), scale
        elif not packed and part.name.endswith("weight_packed"):
            _, scale = next(remaining)
            yield part.with_suffix("weight"), unpack_mxfp4(tensor, scale)
        else:
            yield part, tensor
