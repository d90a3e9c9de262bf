"""Turns documents and captions into token shards."""

import shutil
from collections.abc import Iterator

from k3.chat import ChatFormat, Tokenizer
from k3.data import captions
from k3.data.corpus import read_split
from k3.data.shards import write_shard
from k3.stages.job import Job, Metrics

TEXTS = ("train", "dev", "drills")
DOCUMENTS_AT_ONCE = 256


def run(job: Job) -> Metrics:
    data, chat = job.parents["data"], ChatFormat.load(job.parents["tokenizer"])
    tokenizer = chat.tokenizer
    shards = {name: _encode(tokenizer, read_split(data, name)) for name in TEXTS}
    shards["captions"] = (
        chat.picture(picture) + tokenizer.encode(caption)
        for picture, caption in captions.read_captioned(data)
    )
    chat.save(job.out)
    shutil.copyfile(data / captions.FILE, job.out / captions.FILE)
    metrics: Metrics = {}
    for name, documents in shards.items():
        framed = ([tokenizer.bos, *tokens, tokenizer.eos] for tokens in documents)
        metrics[f"{name}_tokens"] = write_shard(job.out, name, framed)
    return metrics


def _encode(tokenizer: Tokenizer, texts: list[str]) -> Iterator[list[int]]:
    for first in range(0, len(texts), DOCUMENTS_AT_ONCE):
        yield from tokenizer.encode_batch(texts[first : first + DOCUMENTS_AT_ONCE])
