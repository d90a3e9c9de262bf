"""From a recipe's sources to the cleaned, deduplicated splits.

Workers read, clean and sign every document once. Then the signatures alone decide what stays.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from k3.config.data import CorpusConfig, Source
from k3.data.clean.cleaner import Cleaner, check_languages, licence_files
from k3.data.clean.dedup import EvaluationSets, minhash
from k3.data.clean.quality import Classifier
from k3.data.corpus import CorpusEntry, write_split
from k3.data.flow import Flow
from k3.data.read.documents import Document, document_files, file_documents, warn_of_unread
from k3.data.read.fields import Broken
from k3.data.read.files import File
from k3.data.read.records import Reading, hopeless
from k3.data.report import RecordOrigin, Tally
from k3.data.selection import Parts, Passed, Spool, select
from k3.errors import UserError

BATCH_CHARACTERS, TASK_BYTES = 2**20, 2**22
_OVERHEAD = 256
"""What a record weighs besides its text, so that a batch of empty ones ends too."""


@dataclass(frozen=True)
class Listed:
    number: int
    file: File
    licence: File | None


TextRecords = tuple[int, list[tuple[Listed, int, Document | Broken]], Reading]
"""A source's number, records with their file and their number in it, and what was not used."""


class TextPipeline:
    """All that can be wrong with the recipe shows when this is made, before Ray starts."""

    def __init__(self, config: CorpusConfig, evaluation_sets: EvaluationSets) -> None:
        self.config = config
        self.keys, self.sources = zip(*config.named_sources.items(), strict=True)
        self._files, self._facts, self._cleaners = [], [], []
        for key, source in config.named_sources.items():
            check_languages(source.languages, f"{key}.languages")
            files, unread = document_files(source.path)
            warn_of_unread(source.path, unread)
            classifier = Classifier.train(source.quality) if source.quality else None
            facts: dict[str, float] = {"files": len(files), "files_not_read": len(unread)}
            self._files.append(_listed(files, unread))
            self._facts.append(
                facts | ({"quality_accuracy": classifier.accuracy} if classifier else {})
            )
            self._cleaners.append(Cleaner(source, evaluation_sets, classifier))

    @property
    def files(self) -> list[File]:
        return [listed.file for files in self._files for listed in files]

    def run(
        self, flow: Flow, out: Path, seed: int, progress: Callable[[int, int], None]
    ) -> tuple[dict[str, Tally], dict[str, float]]:
        """Writes the three splits. Returns each source's tally, and the splits' sizes."""
        with (
            tempfile.TemporaryDirectory(dir=out) as scratch,
            closing(Spool(Path(scratch), len(self.sources))) as spool,
        ):
            self._clean(flow, spool, progress)
            splits = select(spool, self.config, seed) if len(spool.rows) else {}
            if not splits or not all(splits.values()):
                raise UserError(self._too_little(spool.tallies))
            sizes: dict[str, float] = {}
            for split, parts in splits.items():
                write_split(out, split, self._entries(spool, parts))
                sizes |= {f"{split}_documents": len(parts), f"{split}_bytes": int(parts.size.sum())}
        return dict(zip(self.keys, spool.tallies, strict=True)), sizes

    def _clean(self, flow: Flow, spool: Spool, progress: Callable[[int, int], None]) -> None:
        sizes = [file.size for file in self.files]
        readers = [
            partial(_read, index, source, group)
            for index, source in enumerate(self.sources)
            for group in _groups(self._files[index], min(TASK_BYTES, sum(sizes) // flow.workers))
        ]
        # One file that would keep a worker busy long after the others is shared among them all.
        share = flow.workers > 1 and max(sizes) > max(4 * TASK_BYTES, sum(sizes) / flow.workers)
        begun = set()
        for passed in flow.map(readers, partial(_clean, self._cleaners), share=share):
            spool.add(passed)
            begun |= {(passed.source, file) for file in passed.names}
            progress(len(begun), len(sizes))
            tally = spool.tallies[passed.source]
            if hopeless(len(tally.broken), tally.records) and len(self._files[passed.source]) == 1:
                tally.require_whole(self.sources[passed.source].path, self.config.max_broken)
        for source, tally, facts in zip(self.sources, spool.tallies, self._facts, strict=True):
            tally.require_whole(source.path, self.config.max_broken)
            tally.facts = facts
        spool.seal()

    def _entries(self, spool: Spool, parts: Parts) -> Iterator[CorpusEntry]:
        for item, start, size in zip(parts.item, parts.start, parts.size, strict=True):
            domain = self.sources[spool.rows["source"][item]].domain
            yield CorpusEntry(
                spool.content(item, start, size).decode(), domain, *spool.origin(item)
            )

    def _too_little(self, tallies: Sequence[Tally]) -> str:
        sources = (
            f"{s.path} has {t.summary()}" for s, t in zip(self.sources, tallies, strict=True)
        )
        return (
            f"{self.keys[0]}: the train, development and test splits need one document each that "
            f"is unlike the others; add text, or raise data.max_bytes. {'; '.join(sources)}"
        )


def _listed(files: list[File], unread: list[File]) -> list[Listed]:
    licences = licence_files([*files, *unread])

    def nearest(file: File) -> File | None:
        folders = PurePosixPath(file.name).parents if licences else ()
        return next(filter(None, map(licences.get, folders)), None)

    return [Listed(number, file, nearest(file)) for number, file in enumerate(files)]


def _groups(files: list[Listed], size: int) -> Iterator[list[Listed]]:
    group, total = [], 0
    for listed in files:
        group.append(listed)
        if (total := total + listed.file.size + _OVERHEAD) >= size:
            yield group
            group, total = [], 0
    if group:
        yield group


def _read(index: int, source: Source, files: list[Listed]) -> Iterator[TextRecords]:
    records, size, reading = [], 0, Reading(source.roles)
    for listed in files:
        for number, record in enumerate(file_documents(listed.file, reading)):
            records.append((listed, number, record))
            size += _OVERHEAD + (len(record.text) if isinstance(record, Document) else 0)
            if size >= BATCH_CHARACTERS:
                yield index, records, Reading()
                records, size = [], 0
    yield index, records, reading


def _clean(cleaners: Sequence[Cleaner], batch: TextRecords) -> Passed:
    source, records, reading = batch
    passed = Passed(source, Tally(records=len(records), reading=reading))
    for listed, number, record in records:
        origin = RecordOrigin(listed.file.name, record.place.line)
        if isinstance(record, Broken):
            passed.tally.set_aside(record, origin)
        elif cleaned := cleaners[source].clean(record, listed.licence, origin, passed.tally):
            text, words = cleaned
            passed.keep((listed.number, number), origin, text.encode(), minhash(words, text))
    return passed
