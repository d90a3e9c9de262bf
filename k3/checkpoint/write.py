"""From a model, or from another checkpoint, to a folder in the official layout."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from k3.chat.tokenizer import RESERVED_IDS, Reserved
from k3.checkpoint import shards
from k3.checkpoint.description import (
    CONFIG,
    PREPROCESSOR,
    Description,
    read_description,
    write_description,
)
from k3.checkpoint.read import FUSION, FUSION_FILE, Stream, parts, read_weights, recode
from k3.checkpoint.schema import Settings, Usage
from k3.errors import UserError
from k3.model import K3
from k3.model.parallel.mesh import RankGroup
from k3.model.parallel.shard import holders, mesh_of, meta_model_of, own_experts

COMPANIONS = (
    *("tokenizer*.json", "tiktoken.model", "tokenization_*.py", "encoding_*.py"),
    *("special_tokens_map.json", "added_tokens.json", "chat*.json", "chat_template*"),
    *("generation_config.json", "*processor_config.json", "*process*.py", "media_utils.py"),
    *("README*", "LICENSE*", "NOTICE*"),
)


def save(model: K3, folder: str | Path, *, packed: bool = False, shard_bytes: float = 5e9) -> None:
    """Loses nothing, unless `packed` stores the routed experts as MXFP4.

    Ranks that share a model call this together, and each writes files of its own.
    """
    state = {n: t for n, t in model.state_dict().items() if holders(model, n).rank == 0}
    if any("lora_" in name for name in state):
        raise ValueError("the official layout has no place for adapters: call merge_lora first")
    description, first = describe(meta_model_of(model), packed=packed), own_experts(model).start
    stream = recode(((part.moved(first), part.of(state)) for part in parts(state)), packed=packed)
    _write(description, stream, Path(folder), shard_bytes, mesh_of(model).world)


def convert(source: str | Path, destination: str | Path, *, shard_bytes: float = 5e9) -> None:
    """Checks and copies a checkpoint, holding one shard at a time. Every value stays as it is."""
    source, destination = Path(source), Path(destination)
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination}: exists, and is not an empty folder")
    description = read_description(source)
    _write(description, read_weights(source, description), destination, shard_bytes, RankGroup())
    copy_companions(source, destination)


def copy_companions(source: Path, destination: Path) -> None:
    for path in {path for pattern in COMPANIONS for path in source.glob(pattern)}:
        if path.is_file():
            shutil.copyfile(path, destination / path.name)


def describe(model: K3, *, packed: bool) -> Description:
    settings = Settings(
        mxfp4_weights=model.precision.weights,
        mxfp8_activations=model.precision.activations,
        draft_fusion=bool(model.mtp and model.mtp.fuse),
    )
    usage = Usage(dtype=str(model.embed_tokens.weight.dtype).removeprefix("torch."))
    if (first := model.config.vocab_size - RESERVED_IDS) >= 0:
        usage.bos_token_id = first + Reserved.BOS
        usage.eos_token_id = first + Reserved.END_OF_MSG
        usage.pad_token_id = first + Reserved.PAD
    return Description(model.config, packed, settings, usage)


def _write(
    description: Description, stream: Stream, folder: Path, shard_bytes: float, ranks: RankGroup
) -> None:
    def official() -> Iterator[tuple[str, Tensor]]:
        for part, tensor in stream:
            if part.name == FUSION:
                shards.write_file({FUSION: tensor}, folder / FUSION_FILE)
            elif part.name.endswith("A_log") and description.is_kimi_linear:
                yield part.official(description.model), tensor.view(1, 1, -1, 1)
            else:
                yield part.official(description.model), tensor

    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The description goes first and comes back last, so that half a checkpoint never loads.
        for stale in (CONFIG, FUSION_FILE, PREPROCESSOR):
            (folder / stale).unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{folder}: cannot be written: {error.strerror}") from None
    shards.write(official(), folder, shard_bytes, ranks)
    if ranks.rank == 0:
        write_description(description, folder)
