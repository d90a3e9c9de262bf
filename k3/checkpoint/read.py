"""From a folder to a model."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from k3.checkpoint import shards
from k3.checkpoint.description import CONFIG, Description, read_description
from k3.checkpoint.layout import FUSION_FILE, Part, Stream, parts, recode, skeleton
from k3.checkpoint.shards import Stored
from k3.errors import UserError
from k3.model import K3, Quantization
from k3.model.size import measure

UNPACKED_BYTES = 8 * 2**30


def load(
    folder: str | Path, device: str | torch.device = "cpu", *, keep_packed: bool = False
) -> K3:
    """The model in eval mode and fp32.

    With `keep_packed` the routed experts are frozen and held as MXFP4; those that are not stored
    so are packed one by one as they are read.
    """
    folder = Path(folder)
    description = read_description(folder)
    stream = read_weights(folder, description)
    model = skeleton(description, packed=keep_packed)
    state = {name: torch.empty_like(t, device=device) for name, t in model.state_dict().items()}
    for part, tensor in recode(stream, packed=keep_packed):
        part.of(state).copy_(tensor)
    model.load_state_dict(state, assign=True)
    settings = description.settings
    model.quantize(Quantization(settings.mxfp4_weights, settings.mxfp8_activations))
    return model.eval()


def load_frozen(folder: Path, device: torch.device) -> K3:
    """For inference. Experts that are stored packed stay so, unless unpacking them costs little."""
    description = read_description(folder)
    large = 4 * measure(description.model).total > UNPACKED_BYTES
    return load(folder, device, keep_packed=description.packed and large)


def read_weights(folder: Path, description: Description) -> Stream:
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
    return ((part, _read(name, stored[name], state[part.name])) for part, name in names.items())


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
