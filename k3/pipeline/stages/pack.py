"""Turns documents and captions into token shards: for training, one for each domain."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from k3.chat import ChatFormat, Tokenizer
from k3.chat.images import read_image
from k3.data.corpus import split_entries, split_groups
from k3.data.flow import open_flow
from k3.data.mix import train_shard
from k3.data.shards import (
    CAPTIONS,
    IMAGES,
    ShardWriter,
    Tokens,
    TokenShard,
    copy_ready,
    shard_files,
)
from k3.pipeline.graph import PackSettings
from k3.pipeline.job import Job, Metrics, Stopped

ShardTexts = tuple[str, list[str]]
"""A shard's name, and documents for it."""


def run(job: Job, settings: PackSettings) -> Metrics:
    data, chat = job.parents["data"], ChatFormat.load(job.parents["tokenizer"])
    tokenizer, shards = chat.tokenizer, dict[str, ShardWriter]()
    with ExitStack() as stack:

        def shard(name: str) -> ShardWriter:
            if name not in shards:
                shards[name] = stack.enter_context(ShardWriter(job.out, name))
            return shards[name]

        for config in settings.ready:
            copy_ready(config, tokenizer, shard(train_shard(config.domain)))
        # The tokenizer spreads a batch over one machine's cores by itself.
        with open_flow(job.compute.ray, small=True) as flow:
            reader, work = partial(_texts, data), partial(_encoded, tokenizer)
            for name, tokens, ends in flow.map([reader], work, share=True, ordered=True, here=True):
                if job.stopping():
                    raise Stopped
                shard(name).extend(tokens, ends)
        images = TokenShard(data, IMAGES)
        for index, caption in enumerate(split_entries(data, CAPTIONS)):
            shown = chat.image(read_image(images.document(index).tobytes()))
            text = tokenizer.encode(caption.text)
            shard(CAPTIONS).add([tokenizer.bos, *shown, *text, tokenizer.eos])
    chat.save(job.out)
    for file in shard_files(IMAGES):
        shutil.copyfile(data / file, job.out / file)
    train = sum(writer.tokens for name, writer in shards.items() if name.startswith("train"))
    sizes = {f"{name.replace('-', '_')}_tokens": writer.tokens for name, writer in shards.items()}
    return {"train_tokens": train, **sizes}


def _texts(data: Path) -> Iterator[ShardTexts]:
    for split in ("train", "rephrased", "dev", "drills"):
        for group in split_groups(data, split):
            texts = defaultdict(list)
            for entry in group:
                by_domain = split in ("train", "rephrased")
                texts[train_shard(entry.domain) if by_domain else split].append(entry.text)
            yield from texts.items()


def _encoded(tokenizer: Tokenizer, batch: ShardTexts) -> tuple[str, Tokens, Tokens]:
    """With the documents' tokens in a row, and where each one ends."""
    name, texts = batch
    framed = [[tokenizer.bos, *ids, tokenizer.eos] for ids in tokenizer.encode_batch(texts)]
    return name, np.fromiter(chain(*framed), np.uint32), np.cumsum(list(map(len, framed)))
