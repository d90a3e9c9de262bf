"""From a model, or from another checkpoint, to a folder in the official layout."""

import codecs
import json
import logging
import shutil
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path

from torch import Tensor

from k3.chat import load_renderer
from k3.chat.tokenizer import (
    RESERVED_IDS,
    TRANSFORMERS_FILE,
    Reserved,
    has_tokenizer,
)
from k3.checkpoint import hub, schema, shards
from k3.checkpoint.description import (
    CONFIG,
    PREPROCESSOR,
    Description,
    read_description,
    write_description,
)
from k3.checkpoint.hub import GENERATION
from k3.checkpoint.read import FUSION, FUSION_FILE, Part, Stream, read_weights, recode
from k3.checkpoint.schema import Settings, Usage
from k3.errors import UserError
from k3.model import K3, CausalLM
from k3.model.k3 import is_routed
from k3.model.lora import merged_experts
from k3.model.parallel.fsdp import is_sharded, own_rows, whole
from k3.model.parallel.mesh import RankGroup
from k3.model.parallel.shard import holders, meta_model_of, own_experts

COMPANIONS = (
    *("tokenizer*.json", "tiktoken.model", "tokenization_*.py", "encoding_*.py"),
    *("special_tokens_map.json", "added_tokens.json", "chat*.json", "chat_template*"),
    *("generation_config.json", "*processor_config.json", "*process*.py", "media_utils.py"),
    *("README*", "LICENSE*", "NOTICE*"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken", "LICENCE*"),
)


def save(
    model: CausalLM, folder: str | Path, *, packed: bool = False, shard_bytes: float = 5e9
) -> None:
    """Loses nothing, unless `packed` stores as MXFP4 what QAT rounds. Adapters are written merged.

    Ranks that share a model call this together, and each writes files of its own.
    """
    if not isinstance(model, K3):
        from k3.checkpoint import published  # Late, since `transformers` takes seconds to import.

        return published.save(model, Path(folder), packed=packed, shard_bytes=shard_bytes)
    description = describe(meta_model_of(model), packed=packed)
    stream = chain.from_iterable(own_sections(model, packed=packed))
    write_parts(
        description, stream, Path(folder), shards.file_bytes(model, shard_bytes), model.mesh.world
    )


def own_sections(model: K3, *, packed: bool) -> Iterator[Stream]:
    """For each layer, and for the rest of the model, what falls to this rank to write.

    Between them the ranks get every tensor once, with its adapter merged. They read in step.
    """
    model.mesh.world.wait()
    held = model.state_dict()

    def own(names: Iterable[str]) -> Stream:
        for path, tensors in groupby(names, _owner):
            module, ranks = model.get_submodule(path), holders(model, f"{path}.")
            if is_routed(f"{path}."):
                weight, first = held[next(tensors)], own_experts(model).start
                experts = own_rows(weight) if is_sharded(weight) else ranks.share(len(weight))
                for expert, state in zip(experts, merged_experts(module, experts), strict=True):
                    yield from ((Part(f"{path}.{n}", first + expert), t) for n, t in state.items())
                continue
            for name in tensors:
                tensor, adapter = whole(held[name]), getattr(module, "adapter", None)
                if ranks.rank == zlib.crc32(name.encode()) % ranks.size:
                    yield Part(name), tensor + adapter.update().detach() if adapter else tensor

    layers = map(shards.layer_of, meta_model_of(model).state_dict())
    sections: dict[str, list[str]] = {layer: [] for layer in layers}
    for name in held:
        if ".adapter." not in name:
            sections[shards.layer_of(name)].append(name)
    for names in sections.values():
        yield recode(own(names), packed=packed)


def _owner(name: str) -> str:
    return name.rpartition(".")[0].removesuffix(".base")


def convert(source: str | Path, destination: str | Path, *, shard_bytes: float = 5e9) -> None:
    """Checks and copies a checkpoint, holding one shard at a time. Every value stays as it is."""
    source, destination = hub.locate(source), _empty(destination)
    if hub.is_published(source):
        from k3.checkpoint import published

        published.copy(source, destination, shard_bytes)
    else:
        description = read_description(source)
        write_parts(
            description, read_weights(source, description), destination, shard_bytes, RankGroup()
        )
    copy_companions(source, destination)


def export(source: str | Path, destination: str | Path) -> None:
    """`convert`, ready to chat. A published model comes out as plain `transformers` computes it."""
    source, destination = hub.locate(source), _empty(destination)
    if hub.is_published(source):
        from k3.checkpoint import published

        published.export(source, destination)
        copy_companions(source, destination)
    else:
        convert(source, destination)
    complete_chat(destination)


def complete_chat(folder: Path) -> None:
    """Adds a chat template and generation settings, to a folder that lacks them."""
    if not has_tokenizer(folder):
        logging.getLogger(__name__).warning("the model has no tokenizer, and so no chat template")
        return
    path = folder / TRANSFORMERS_FILE
    settings = schema.parse(schema.read_bytes(path), path) if path.exists() else {}
    has_template = "chat_template" in settings or any(folder.glob("chat_template*"))
    if has_template and (folder / GENERATION).exists():
        return
    chat = load_renderer(folder)
    if not (folder / GENERATION).exists():
        ids = {"bos_token_id": chat.tokenizer.bos, "pad_token_id": chat.tokenizer.pad}
        generation = ids | {"eos_token_id": list(chat.stop_ids)}
        (folder / GENERATION).write_text(json.dumps(generation, indent=2) + "\n")
    if not has_template:
        chat.save(folder)


def _empty(folder: str | Path) -> Path:
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder}: exists, and is not an empty folder")
    return folder


def copy_companions(source: Path, destination: Path) -> None:
    """The tokenizer, the licence and the like; a published model's code only if it is trusted."""
    patterns = (*COMPANIONS, *["*.py"] * (hub.trusts_remote_code() and hub.is_published(source)))
    for path in {path for pattern in patterns for path in source.glob(pattern)}:
        if path.suffix == ".json" and path.is_file():  # `transformers` takes no byte-order mark.
            (destination / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        elif path.is_file():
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


def write_parts(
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
