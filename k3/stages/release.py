"""The finished model in the official layout, with its tokenizer and a card from its lineage."""

import json

from k3 import checkpoint
from k3.config.recipe import ReleaseConfig
from k3.model.size import measure
from k3.records.finding import FINDINGS_FILE, Finding
from k3.stages.card import write_card
from k3.stages.job import Job, Metrics


def run(job: Job, config: ReleaseConfig, name: str) -> Metrics:
    checkpoint.convert(job.parents["model"], job.out, shard_bytes=config.shard_bytes)
    rows = json.loads((job.parents["evaluate"] / FINDINGS_FILE).read_text())["findings"]
    write_card(job.out, name, job.ancestry, [Finding(**row) for row in rows])
    size = measure(checkpoint.read_config(job.out))
    return {"parameters": size.total, "active_parameters": size.active}
