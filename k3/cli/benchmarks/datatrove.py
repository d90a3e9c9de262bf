"""The same steps in datatrove: Gopher's rules, scrubbing, and MinHash deduplication."""

from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.logging import logger
from datatrove.utils.word_tokenizers import WordTokenizer


class Spaces(WordTokenizer):  # type: ignore[misc]
    """As k3 finds words. With its default, spaCy, datatrove would be doing more work."""

    def word_tokenize(self, text: str) -> list[str]:
        return text.split()

    def sent_tokenize(self, text: str) -> list[str]:
        raise NotImplementedError

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        raise NotImplementedError


def run_datatrove(corpus: Path, work: Path, cores: int) -> int:
    """Returns the number of documents kept. Nothing is compressed, and workers are forked."""
    logger.disable("datatrove")
    clean, signatures, pairs, copies, out = (str(work / name) for name in "abcde")
    words, config = Spaces(), minhash.MinhashConfig()
    first = [
        JsonlReader(str(corpus)),
        GopherRepetitionFilter(language=words),
        GopherQualityFilter(language=words),
        PIIFormatter(),
        JsonlWriter(clean, compression=None),
        minhash.MinhashDedupSignature(signatures, config, language=words),
    ]
    last = [
        JsonlReader(clean),
        minhash.MinhashDedupFilter(copies),
        JsonlWriter(out, compression=None),
    ]
    stages = [
        (first, cores),
        ([minhash.MinhashDedupBuckets(signatures, pairs, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(pairs, copies, config)], 1),
        (last, cores),
    ]
    for number, (steps, tasks) in enumerate(stages):
        logs = str(work / f"logs-{number}")
        LocalPipelineExecutor(steps, tasks, min(cores, tasks), logs, start_method="fork").run()
    return sum(file.read_bytes().count(b"\n") for file in Path(out).iterdir())
