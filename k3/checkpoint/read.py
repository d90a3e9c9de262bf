"""From a folder to a model."""

from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import Tensor

from k3.checkpoint import shards
from k3.checkpoint.description import CONFIG, Description, read_description
from k3.checkpoint.layout import FUSION_FILE, Part, Stream, parts, recode, skeleton
from k3.checkpoint.shards import Stored
from k3.errors import UserError
from k3.model import K3, Quantization
from k3.model.initialize import allocate
from k3.model.size import measure
from k3.parallel.share import own_experts

UNPACKED_BYTES = 8 * 2**30


def load(
    folder: str | Path, device: str | torch.device = "cpu", *, keep_packed: bool = False
) -> K3:
    """The model in eval mode and fp32.

    With `keep_packed` the routed experts are frozen and held as MXFP4; those that are not stored
    so are packed one by one as they are read.
    """
    model = outline(Path(folder), keep_packed=keep_packed)
    allocate(model, device)
    fill(model, Path(folder))
    return model


def load_frozen(folder: Path, device: torch.device) -> K3:
    """For inference."""
    return load(folder, device, keep_packed=stays_packed(folder))


def stays_packed(folder: Path) -> bool:
    """Frozen experts that are stored packed stay so, unless unpacking them costs little."""
    description = read_description(folder)
    return description.packed and 4 * measure(description.model).total > UNPACKED_BYTES


def outline(folder: Path, *, keep_packed: bool = False) -> K3:
    """The model on the meta device, once the folder is known to hold it."""
    description = read_description(folder)
    read_weights(folder, description)
    model = skeleton(description, packed=keep_packed)
    settings = description.settings
    model.quantize(Quantization(settings.mxfp4_weights, settings.mxfp8_activations))
    return model.eval()


def fill(model: K3, folder: Path) -> None:
    """Reads what the model holds, be it a rank's share. What the folder lacks stays as it is."""
    # An adapter of packed experts moves them one level down.
    state = {name.replace(".base.", "."): t for name, t in model.state_dict().items()}
    modules, own = {name.rpartition(".")[0] for name in state}, own_experts(model)

    def held(part: Part) -> bool:
        here = part.expert is None or part.expert in own
        return here and part.name.rpartition(".")[0] in modules

    stream = read_weights(folder, read_description(folder), held)
    for part, tensor in recode(stream, packed=any(n.endswith("weight_packed") for n in state)):
        part.moved(-own.start).of(state).copy_(tensor)


def read_weights(
    folder: Path, description: Description, wanted: Callable[[Part], bool] = lambda part: True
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
    return ((p, _read(n, stored[n], state[p.name])) for p, n in names.items() if wanted(p))


def _find(name: str, stored: Collection[str]) -> str:
    """`transformers` saves a dense MLP under the name of a sparse one."""
    respelt = name.replace(".mlp.", ".block_sparse_moe.")
    return respelt if name not in stored and respelt in stored else name


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more


def _check(name: str, stored: Stored, part: Part, wanted: Tensor) -> None:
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
    if stored.dtype.is_floating_point != wanted.is_floating_point():
        kind = "floating-point numbers" if wanted.is_floating_point() else "uint8"
        raise UserError(f"{stored.path}: {name} holds {stored.dtype}, not {kind}")


def _read(name: str, stored: Stored, wanted: Tensor) -> Tensor:
    tensor = stored.read()
    if not name.endswith("A_log"):
        return tensor
    heads = len(wanted)
    if tensor.flatten()[heads:].any():
        raise UserError(f"{stored.path}: {name} has more than the {heads} values {CONFIG} implies")
    return tensor.flatten()[:heads]
