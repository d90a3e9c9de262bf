"""Brings the files that ranks wrote, on whichever machine, together on the first rank."""

from pathlib import Path

import torch
from torch import distributed

from k3.parallel.mesh import Group

CHUNK_BYTES = 2**26


def collect(folder: Path, world: Group) -> None:
    """Each rank names its own folder. Of files with one name, the lowest rank's is kept."""
    own = {p.relative_to(folder): p.stat().st_size for p in folder.rglob("*") if p.is_file()}
    taken: set[Path] = set()
    for rank, files in enumerate(world.gather(own)):
        for name in sorted(files.keys() - taken):
            if rank and world.rank in (0, rank):
                _transfer(folder / name, files[name], world, rank)
        taken |= files.keys()


def _transfer(path: Path, size: int, world: Group, source: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("rb" if world.rank == source else "wb") as file:
        for start in range(0, size, CHUNK_BYTES):
            chunk = torch.empty(min(CHUNK_BYTES, size - start), dtype=torch.uint8)
            if world.rank == source:
                file.readinto(chunk.numpy().data)  # type: ignore[attr-defined]
                distributed.send(chunk, world.members[0], world.handle)
            else:
                distributed.recv(chunk, world.members[source], world.handle)
                file.write(chunk.numpy().data)
