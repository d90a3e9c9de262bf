"""From a folder in the official layout to a model.

Weights travel as a stream of parts: a whole tensor, or one expert's slice of a stacked one.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from k3.checkpoint import hub, shards
from k3.checkpoint.description import CONFIG, Description, read_description
from k3.checkpoint.schema import Settings, Usage
from k3.checkpoint.shards import TensorLocation
from k3.config.model import ModelConfig
from k3.errors import UserError
from k3.model import K3, CausalLM, Quantization
from k3.model.initialize import allocate
from k3.model.moe import pack_experts
from k3.model.mx import pack_mxfp4, unpack_mxfp4
from k3.model.parallel.fsdp import is_sharded, local, own_rows
from k3.model.parallel.shard import held_rows
from k3.model.size import measure

FUSION = "mtp.fuse.weight"
FUSION_FILE = "draft/fusion.safetensors"
"""In a subfolder: other tools know no fusion, and may read every safetensors file at the top."""
UNPACKED_BYTES = 8 * 2**30
CHECKED_BYTES = 5e9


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


def load(
    folder: str | Path, device: str | torch.device = "cpu", *, keep_packed: bool = False
) -> CausalLM:
    """The model in a folder or under a Hub name, in eval mode and fp32.

    With `keep_packed` K3's routed experts are frozen and held as MXFP4; those that are not stored
    so are packed one by one as they are read.
    """
    folder = hub.locate(folder)
    if hub.is_published(folder):
        from k3.checkpoint import published  # Late, since `transformers` takes seconds to import.

        if keep_packed:
            raise UserError(f"{folder}: keep_packed works only on K3")
        return published.load(folder, device)
    model = meta_model(folder, keep_packed=keep_packed)
    allocate(model, device)
    fill(model, folder)
    return model


def load_frozen(folder: Path, device: torch.device) -> CausalLM:
    """For inference."""
    return load(folder, device, keep_packed=not hub.is_published(folder) and stays_packed(folder))


def parameter_counts(folder: Path) -> tuple[int, int]:
    """All of the text model's parameters, and those that a token uses. No weight is read."""
    if hub.is_published(folder):
        from k3.checkpoint import published

        return published.parameter_counts(folder)
    size = measure(read_description(folder).model)
    return size.total, size.active


def loads_anywhere(folder: Path) -> bool:
    """Whether a check may load the whole model, in a process that was not sized for it."""
    return 4 * parameter_counts(folder)[0] <= CHECKED_BYTES


def stays_packed(folder: Path, *, or_rounded: bool = False) -> bool:
    """Frozen experts that are stored packed stay so, unless unpacking them costs little.

    `or_rounded` packs those that QAT rounds too, which changes no value that they compute with.
    """
    description = read_description(folder)
    on_grid = description.packed or (or_rounded and description.settings.mxfp4_weights)
    return on_grid and worth_packing(description.model)


def worth_packing(config: ModelConfig) -> bool:
    return 4 * measure(config).total > UNPACKED_BYTES


def meta_model(folder: Path, *, keep_packed: bool = False) -> K3:
    """The model on the meta device, once the folder is known to hold it."""
    description = read_description(folder)
    read_weights(folder, description)
    model = skeleton(description, packed=keep_packed)
    settings = description.settings
    model.quantize(Quantization(settings.mxfp4_weights, settings.mxfp8_activations))
    return model.eval()


def fill(model: K3, folder: Path) -> None:
    """Reads what the model holds, be it a rank's share. What the folder lacks stays as it is."""
    share = _HeldState(model)
    share.copy(read_weights(folder, read_description(folder), share.holds, share.rows))


def receive(model: K3, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """`fill`, from whole tensors under their official names."""
    share, description = _HeldState(model), Description(model.config, False, Settings(), Usage())
    known: dict[str, Part] = {FUSION: Part(FUSION)}
    for part in parts(skeleton(description, packed=False).state_dict()):
        forms = ("weight", "weight_packed", "weight_scale") if part.expert is not None else ()
        known |= {p.official(model.config): p for p in (part, *map(part.with_suffix, forms))}

    def own() -> Stream:
        for name, tensor in tensors:
            if share.holds(part := known[name]):
                rows = share.rows(part)
                yield part, tensor if rows is None else tensor[rows.start : rows.stop]

    share.copy(own())


class _HeldState:
    """What a rank holds of a model, by the parts of a checkpoint."""

    def __init__(self, model: K3) -> None:
        # An adapter of packed experts moves them one level down.
        self.state = {name.replace(".base.", "."): t for name, t in model.state_dict().items()}
        self.held = {
            name.rpartition(".")[0]: held_rows(model, name, t) for name, t in self.state.items()
        }

    def holds(self, part: Part) -> bool:
        rows = self.held.get(part.name.rpartition(".")[0])
        return rows is not None and (part.expert is None or part.expert in rows)

    def rows(self, part: Part) -> range | None:
        """Of a matrix that this rank has only some of."""
        if part.expert is None and is_sharded(weight := self.state[part.name]):
            return own_rows(weight)
        return None

    def copy(self, stream: Stream) -> None:
        own = {name: local(tensor) for name, tensor in self.state.items()}
        for part, tensor in recode(stream, packed=any(n.endswith("weight_packed") for n in own)):
            target = part.moved(-self.held[part.name.rpartition(".")[0]].start).of(own)
            target.copy_(tensor.view(target.shape))


def read_weights(
    folder: Path,
    description: Description,
    wanted: Callable[[Part], bool] = lambda part: True,
    rows: Callable[[Part], range | None] = lambda part: None,
) -> Stream:
    """Checks every name, shape, type and length now; the stream then reads one tensor at a time."""
    stored = shards.scan(folder)
    if description.settings.draft_fusion:
        stored |= shards.scan_file(folder / FUSION_FILE)
    state = skeleton(description, packed=description.packed).state_dict()
    names = {part: _find(part.official(description.model), stored) for part in parts(state)}

    missing = [name for name in names.values() if name not in stored]
    extra = sorted(stored.keys() - names.values())
    if missing or extra:
        faults = [f"missing {_some(missing)}"] * bool(missing)
        faults += [f"unexpected {_some(extra)}"] * bool(extra)
        raise UserError(f"{folder}: the tensors do not match {CONFIG}: {'; '.join(faults)}")
    for part, name in names.items():
        _check(name, stored[name], part, state[part.name])
    return ((p, _read(n, stored[n], state[p.name], rows(p))) for p, n in names.items() if wanted(p))


def _find(name: str, stored: Collection[str]) -> str:
    """`transformers` saves a dense MLP under the name of a sparse one."""
    respelt = name.replace(".mlp.", ".block_sparse_moe.")
    return respelt if name not in stored and respelt in stored else name


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more


def _check(name: str, stored: TensorLocation, part: Part, wanted: Tensor) -> None:
    shape = tuple(wanted.shape if part.expert is None else wanted.shape[1:])
    fits = stored.shape == shape
    if name.endswith("A_log"):
        # K3's release pads it with zeros, and Kimi Linear keeps it ready to broadcast.
        padded = len(stored.shape) == 1 and stored.shape > shape
        fits |= padded or stored.shape == (1, 1, *shape, 1)
    if not fits:
        raise UserError(
            f"{stored.path}: {name} has the shape {list(stored.shape)}; "
            f"{CONFIG} implies {list(shape)}"
        )
    if stored.dtype != wanted.dtype and not (
        stored.dtype.is_floating_point and wanted.is_floating_point()
    ):
        kind = "floating-point numbers" if wanted.is_floating_point() else "uint8"
        raise UserError(f"{stored.path}: {name} holds {stored.dtype}, not {kind}")


def _read(name: str, stored: TensorLocation, wanted: Tensor, rows: range | None) -> Tensor:
    tensor = (stored if rows is None else stored.rows(rows.start, len(rows))).read()
    if not name.endswith("A_log"):
        return tensor
    heads = len(wanted)
    if tensor.flatten()[heads:].any():
        raise UserError(f"{stored.path}: {name} has more than the {heads} values {CONFIG} implies")
    return tensor.flatten()[:heads]
