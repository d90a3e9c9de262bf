"""The finished model, with its tokenizer and a card from its lineage."""

from k3 import checkpoint
from k3.checkpoint.read import parameter_counts
from k3.checkpoint.write import complete_chat
from k3.pipeline.graph import ReleaseSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.report.card import write_card
from k3.records.results import RESULTS_FILE, Results


def run(job: Job, settings: ReleaseSettings) -> Metrics:
    checkpoint.convert(job.parents["model"], job.out, shard_bytes=settings.config.shard_bytes)
    complete_chat(job.out)
    measured = job.parents.get("evaluate")
    results = Results.loads((measured / RESULTS_FILE).read_bytes()) if measured else Results()
    # Every stage hands the base's card on.
    theirs = path.read_text("utf-8", "replace") if (path := job.out / "README.md").exists() else ""
    write_card(job.out, settings.name, job.ancestry, results, theirs)
    total, active = parameter_counts(job.out)
    failed = sum(not verdict.passed for verdict in results.verdicts)
    return {"parameters": total, "active_parameters": active, "gates_failed": failed}
