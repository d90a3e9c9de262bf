"""Turns documents and captions into token shards."""

import shutil

from k3.chat import ChatFormat
from k3.data import captions
from k3.data.corpus import read_split
from k3.data.shards import write_shard
from k3.stages.job import Job, Metrics

TEXTS = ("train", "dev", "drills")


def run(job: Job) -> Metrics:
    data, chat = job.parents["data"], ChatFormat.load(job.parents["tokenizer"])
    tokenizer = chat.tokenizer
    shards = {
        **{name: tokenizer.encode_batch(read_split(data, name)) for name in TEXTS},
        "captions": [
            chat.picture(picture) + tokenizer.encode(caption)
            for picture, caption in captions.read_captioned(data)
        ],
    }
    chat.save(job.out)
    shutil.copyfile(data / captions.FILE, job.out / captions.FILE)
    return {
        f"{name}_tokens": write_shard(
            job.out, name, [[tokenizer.bos, *d, tokenizer.eos] for d in ds]
        )
        for name, ds in shards.items()
        if ds
    }
