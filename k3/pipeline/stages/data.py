"""Reads, cleans, deduplicates and splits what pretraining learns from, and adds what is made."""

from collections.abc import Iterator
from itertools import chain
from random import Random

from k3.chat.images import png_bytes
from k3.config.data import CorpusConfig
from k3.config.site import home
from k3.data.clean.dedup import EvaluationSets
from k3.data.corpus import CorpusEntry, split_of, write_split
from k3.data.flow import is_small, open_flow
from k3.data.images import clean_images, write_images
from k3.data.read.files import list_files
from k3.data.rephrase import Rephraser, rephrase
from k3.data.report import Tally, totals, write_report
from k3.data.synthetic import captioned_drawing, digits, drill
from k3.data.text import TextPipeline
from k3.errors import UserError
from k3.pipeline.job import Job, Metrics, Stopped
from k3.seeds import derive


def run(job: Job, config: CorpusConfig) -> Metrics:
    def progress(done: int, total: int) -> None:
        if job.stopping():
            raise Stopped
        job.report(done, total, {})

    evaluation_sets = EvaluationSets(config.evaluation_sets)
    pipeline = TextPipeline(config, evaluation_sets)
    small = is_small(chain(pipeline.files, *map(list_files, config.captioned)))
    with open_flow(job.compute.ray, small=small) as flow:
        tallies, metrics = pipeline.run(flow, job.out, job.seed, progress)
        metrics |= totals(tallies)
        for key, source in config.named_sources.items():
            for warning in tallies[key].reading.warnings(source.path):
                job.warn(warning)
        found = clean_images(flow, config, evaluation_sets, job.out, tallies)
        metrics["pictures"] = write_images(job.out, chain(_made(config, job.seed), found))
        if config.rephrase:
            memo = config.rephrase.memo or str(home() / "memo")
            tally = tallies["data.rephrase"] = Tally()
            rephraser = Rephraser(config.rephrase, evaluation_sets, memo, job.seed)
            write_split(job.out, "rephrased", rephrase(flow, rephraser, job.out, tally, progress))
            if not tally.kept:
                raise UserError(f"data.rephrase: no chunk passed: {tally.summary()}")
            metrics |= {"chunks_rephrased": tally.records, "chunks_faithful": tally.kept}
        else:
            write_split(job.out, "rephrased", ())
    rng = Random(job.seed)
    write_split(job.out, "drills", (CorpusEntry(drill(rng), "math") for _ in range(config.drills)))
    job.attach("report.html", write_report(job.out, "report", tallies))
    return metrics


def _made(config: CorpusConfig, seed: int) -> Iterator[tuple[bytes, str]]:
    for digit in digits() if config.pictures else ():
        if split_of(digit.content) == "train":
            yield png_bytes(digit.image), f"The picture shows the digit {digit.label}"
    for number in range(config.drawings):
        yield captioned_drawing(Random(derive(seed, "drawing", number)))
