"""A trial's base model on held-out text, and on text of another kind."""

import importlib.util
import json
import math
from pathlib import Path

from k3.chat import load_renderer
from k3.config.experiment import Measures
from k3.data.corpus import read_split
from k3.data.read.documents import read_documents
from k3.eval.text import passages
from k3.model import Quantization
from k3.pipeline.graph import TextScoreSettings
from k3.pipeline.job import Job, Metrics
from k3.records.batch import Example
from k3.train import loading
from k3.train.next_token import read

PASSAGE = 4
"""Characters in a passage for each token of the context."""
DOCUMENTS = 10_000


def run(job: Job, settings: TextScoreSettings) -> Metrics:
    measures, context = settings.measures, settings.context
    model = loading.frozen(job.parents["model"], job.compute)
    tokenizer = load_renderer(job.parents["model"]).tokenizer
    if settings.rounded:
        model.quantize(Quantization(weights=True, activations=True))
    texts = {
        "bits_per_byte": read_split(job.parents["data"], "test", DOCUMENTS),
        "dev_bits_per_byte": read_split(job.parents["data"], "dev", DOCUMENTS),
        "other_bits_per_byte": _other_documents(measures),
    }
    metrics = {}
    for name, documents in texts.items():
        parts = passages(documents, PASSAGE * context, measures.text_bytes)
        rows = ([tokenizer.bos, *ids] for ids in tokenizer.encode_batch(parts))
        windows = [r[s : s + context + 1] for r in rows for s in range(0, len(r) - 1, context)]
        reading = read(model, list(map(Example, windows)), job.compute)
        metrics[name] = reading.nats / math.log(2) / sum(len(p.encode()) for p in parts)
        if name == "bits_per_byte" and reading.loads.numel():
            metrics["busiest_expert"] = float((reading.loads.amax(1) / reading.loads.mean(1)).max())
    (job.out / "score.json").write_text(json.dumps({"version": 1, "metrics": metrics}))
    return metrics


def _other_documents(measures: Measures) -> list[str]:
    if measures.other_text:
        return [document.text for document in read_documents(measures.other_text)]
    # Found, not imported: scikit-learn takes a second to load.
    spec = importlib.util.find_spec("sklearn")
    assert spec and spec.origin
    files = sorted(Path(spec.origin).parent.glob("datasets/descr/*.rst"))
    return [file.read_text(encoding="utf-8") for file in files]
