"""A folder of safetensors files, read a tensor at a time and written a shard at a time."""

import json
import math
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from pydantic import BaseModel, NonNegativeInt
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from k3.checkpoint import schema as documents
from k3.errors import UserError
from k3.model import CausalLM
from k3.model.k3 import is_routed
from k3.model.parallel.fsdp import local
from k3.model.parallel.mesh import RankGroup
from k3.records.storage import StoreFault, demand, is_lazy, peeking

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}
DTYPES |= {"I64": torch.int64, "I32": torch.int32, "BOOL": torch.bool}
LARGEST_HEADER = 100_000_000
HEADER_BYTES_PER_TENSOR = 128


@dataclass(frozen=True, slots=True)
class TensorLocation:
    """Where one tensor lies."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, first: int, count: int) -> "TensorLocation":
        offset = self.offset + first * (self.nbytes // self.shape[0])
        return replace(self, offset=offset, shape=(count, *self.shape[1:]))

    def read(self) -> Tensor:
        demand(self.path)
        # A copy, not a memory map: mapped pages would stay resident, and follow a rewritten file.
        content = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(content.numpy().data) != self.nbytes:
                raise UserError(f"{self.path}: the file shrank while it was being read")
        return content.view(self.dtype).view(self.shape)


class _Index(BaseModel):
    weight_map: dict[str, str]


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


def scan(folder: Path) -> dict[str, TensorLocation]:
    """Finds every tensor of a checkpoint, from the headers alone."""
    index = folder / INDEX
    if not index.exists():
        if not (folder / SINGLE).exists():
            raise UserError(f"{folder}: has neither {SINGLE} nor {INDEX}; pickles are never read")
        return scan_file(folder / SINGLE)

    document = documents.parse(documents.read_bytes(index), index)
    homes = documents.check(_Index, document, index).weight_map
    tensors: dict[str, TensorLocation] = {}
    for home, example in {home: name for name, home in homes.items()}.items():
        # The name is checked, not its target: a hub's cache is made of links to outside files.
        if Path(home).name != home or not home.endswith(".safetensors"):
            raise UserError(f"{index}: {example}: {home} is not a safetensors file in this folder")
        if not (is_lazy(folder / home) or (folder / home).is_file()):
            raise UserError(f"{folder / home}: missing; it should hold {example}")
        for name, stored in scan_file(folder / home).items():
            if homes.get(name) != home:
                raise UserError(f"{stored.path}: holds {name}, which {INDEX} does not put there")
            tensors[name] = stored
    for name, home in homes.items():
        if name not in tensors:
            raise UserError(f"{folder / home}: lacks {name}, which {INDEX} puts there")
    return tensors


def scan_file(path: Path) -> dict[str, TensorLocation]:
    try:
        with peeking(path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            length = int.from_bytes(file.read(8), "little")
            if not 0 < length <= min(size - 8, LARGEST_HEADER):
                raise UserError(
                    f"{path}: not a safetensors file: it is cut off inside its header, or is a "
                    "Git LFS pointer in place of the weights"
                )
            header = documents.parse(file.read(length), path)
    except StoreFault:
        raise
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    header.pop("__metadata__", None)
    entries = documents.check(dict[str, _Entry], header, path)

    tensors = {}
    expected = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in DTYPES:
            raise UserError(f"{path}: {name} has the type {entry.dtype}, which is not implemented")
        stored = TensorLocation(path, 8 + length + expected, DTYPES[entry.dtype], entry.shape)
        if entry.data_offsets != (expected, expected + stored.nbytes):
            raise UserError(f"{path}: {name} is corrupt: its offsets do not fit its shape")
        if (lost := stored.offset + stored.nbytes - size) > 0:
            raise UserError(f"{path}: {name} is truncated: the file ends {lost} bytes too early")
        tensors[name] = stored
        expected += stored.nbytes
    return tensors


def layer_of(name: str) -> str:
    """The start of a tensor's name, up to its layer's number. Empty outside the layers."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""


def file_bytes(model: CausalLM, most: float) -> float:
    """A file is put together in memory, so under ZeRO-3 it is a small part of a rank's shard."""
    if not model.mesh.config.fsdp:
        return most
    return min(most, max(2**24, sum(local(weight).nbytes for weight in model.parameters()) / 8))


def write(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: float, ranks: RankGroup
) -> None:
    """Replaces a folder's weights. Only a file with a single tensor can exceed `shard_bytes`."""
    for stale in (folder / SINGLE, folder / INDEX, *folder.glob("model-*.safetensors")):
        stale.unlink(missing_ok=True)
    ranks.wait()

    written: dict[Path, list[str]] = {}
    # Routed experts get files of their own, which a machine that holds others need not download.
    shards: tuple[dict[str, Tensor], ...] = ({}, {})
    used, total = [0, 0], 0

    def flush(shard: dict[str, Tensor]) -> None:
        path = folder / f"model-{ranks.rank}.{len(written)}.safetensors"
        write_file(shard, path)
        written[path] = list(shard)
        shard.clear()

    for name, tensor in tensors:
        kind = int(ranks.size > 1 and is_routed(name))
        size = tensor.nbytes + len(name) + HEADER_BYTES_PER_TENSOR
        if shards[kind] and used[kind] + size > shard_bytes:
            flush(shards[kind])
            used[kind] = 0
        shards[kind][name] = tensor
        used[kind] += size
        total += tensor.nbytes
    for shard in filter(None, shards):
        flush(shard)

    counts = ranks.gather(len(written))
    homes: dict[str, str] = {}
    for number, (path, names) in enumerate(written.items(), 1 + sum(counts[: ranks.rank])):
        home = f"model-{number:05}-of-{sum(counts):06}.safetensors" if sum(counts) > 1 else SINGLE
        path.rename(folder / home)
        homes |= dict.fromkeys(names, home)
    totals, maps = zip(*ranks.gather((total, homes)), strict=True)
    if ranks.rank == 0 and sum(counts) > 1:
        index = {"metadata": {"total_size": sum(totals)}, "weight_map": dict(ChainMap(*maps))}
        (folder / INDEX).write_text(json.dumps(index, indent=1, sort_keys=True) + "\n")


def write_file(tensors: dict[str, Tensor], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    # The library leaves a file that only its owner can read, whatever the umask.
    path.touch()
    mode = path.stat().st_mode
    with naming_os_errors(path):
        save_file({n: t.cpu().contiguous() for n, t in tensors.items()}, path, {"format": "pt"})
    path.chmod(mode)


@contextmanager
def naming_os_errors(path: Path) -> Iterator[None]:
    """A full disk is known by its number, which the library gives only as text."""
    try:
        yield
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None
        raise
