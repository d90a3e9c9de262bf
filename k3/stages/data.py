"""Reads, deduplicates and splits what pretraining learns from."""

import logging
from random import Random

from k3.config.data import DataConfig
from k3.data.captions import write_captioned
from k3.data.corpus import build_corpus, write_split
from k3.data.digits import digits
from k3.data.drills import drill
from k3.data.sources import passed_over
from k3.data.splits import split_of
from k3.stages.job import Job, Metrics


def run(job: Job, config: DataConfig) -> Metrics:
    if unread := passed_over(config.text):
        logging.getLogger(__name__).warning(
            "data.text: %d files are neither text nor JSON and are not read, such as %s",
            len(unread),
            unread[0],
        )
    corpus = build_corpus(config, job.seed)
    metrics: Metrics = {"duplicates": corpus.duplicates, "over_max_bytes": corpus.unsampled}
    for split, documents in corpus.splits.items():
        write_split(job.out, split, documents)
        metrics[f"{split}_documents"] = len(documents)
        metrics[f"{split}_bytes"] = sum(len(text.encode()) for text in documents)
    rng = Random(job.seed)
    write_split(job.out, "drills", [drill(rng) for _ in range(config.drills)])
    pictures = [
        (digit.picture, f"The picture shows the digit {digit.label}")
        for digit in (digits() if config.pictures else ())
        if split_of(digit.content) == "train"
    ]
    write_captioned(job.out, pictures)
    return metrics | {"pictures": len(pictures), "files_not_read": len(unread)}
