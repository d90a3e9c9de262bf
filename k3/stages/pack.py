"""Turns documents and captions into token shards: for training, one for each domain."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from k3.chat import ChatFormat, Tokenizer
from k3.chat.pictures import read_picture
from k3.config.data import TokenShards
from k3.data.corpus import Entry, split_groups
from k3.data.mix import train_shard
from k3.data.ready import copy_ready
from k3.data.shards import CAPTIONS, PICTURES, Shard, ShardWriter, shard_files
from k3.stages.job import Job, Metrics


def run(job: Job, ready: tuple[TokenShards, ...]) -> Metrics:
    data, chat = job.parents["data"], ChatFormat.load(job.parents["tokenizer"])
    tokenizer, shards = chat.tokenizer, dict[str, ShardWriter]()
    with ExitStack() as stack:

        def shard(name: str) -> ShardWriter:
            if name not in shards:
                shards[name] = stack.enter_context(ShardWriter(job.out, name))
            return shards[name]

        def add(name: str, tokens: list[int]) -> None:
            shard(name).add([tokenizer.bos, *tokens, tokenizer.eos])

        for config in ready:
            copy_ready(config, tokenizer, shard(train_shard(config.domain)))
        for split in ("train", "rephrased"):
            for entry, tokens in _encoded(tokenizer, data, split):
                add(train_shard(entry.domain), tokens)
        for split in ("dev", "drills"):
            for _, tokens in _encoded(tokenizer, data, split):
                add(split, tokens)
        pictures = Shard(data, PICTURES)
        for index, (_, tokens) in enumerate(_encoded(tokenizer, data, CAPTIONS)):
            add(CAPTIONS, chat.picture(read_picture(pictures.document(index).tobytes())) + tokens)
    chat.save(job.out)
    for file in shard_files(PICTURES):
        shutil.copyfile(data / file, job.out / file)
    train = sum(writer.tokens for name, writer in shards.items() if name.startswith("train"))
    sizes = {f"{name.replace('-', '_')}_tokens": writer.tokens for name, writer in shards.items()}
    return {"train_tokens": train, **sizes}


def _encoded(tokenizer: Tokenizer, data: Path, split: str) -> Iterator[tuple[Entry, list[int]]]:
    """The tokenizer spreads a group over all cores by itself."""
    for group in split_groups(data, split):
        yield from zip(group, tokenizer.encode_batch(entry.text for entry in group), strict=True)
