"""The finished model in the official layout, with its tokenizer and a card from its lineage."""

from k3 import checkpoint
from k3.config.recipe import ReleaseConfig
from k3.model.size import measure
from k3.pipeline.job import Job, Metrics
from k3.pipeline.report.card import write_card
from k3.records.results import RESULTS_FILE, Results


def run(job: Job, config: ReleaseConfig, name: str) -> Metrics:
    checkpoint.convert(job.parents["model"], job.out, shard_bytes=config.shard_bytes)
    results = Results.loads((job.parents["evaluate"] / RESULTS_FILE).read_bytes())
    write_card(job.out, name, job.ancestry, results)
    size = measure(checkpoint.read_config(job.out))
    failed = sum(not verdict.passed for verdict in results.verdicts)
    return {"parameters": size.total, "active_parameters": size.active, "gates_failed": failed}
