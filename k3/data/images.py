"""From a recipe's pictures and videos to distinct captioned pictures."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from k3.config.data import CorpusConfig
from k3.config.section import MissingExtra
from k3.data.clean.dedup import (
    SAME_PICTURE,
    EvaluationSets,
    Words,
    clusters,
    perceptual_hash,
    repaired,
    similar_pictures,
)
from k3.data.clean.scrub import scrubbed
from k3.data.corpus import CorpusEntry, write_split
from k3.data.flow import Flow
from k3.data.read.documents import Captioned, source_captioned
from k3.data.read.fields import Broken
from k3.data.read.files import list_files
from k3.data.report import RecordOrigin, Tally
from k3.data.selection import Passed, Spool
from k3.data.shards import CAPTIONS, PICTURES, ShardWriter
from k3.errors import UserError

BATCH = 32
SMALLEST_SIDE, WIDEST = 8, 20

Pair = tuple[bytes, str]
"""A picture's file, and its caption."""
Batch = tuple[int, list[tuple[int, RecordOrigin, Captioned | Broken]]]


def write_pictures(out: Path, pairs: Iterable[Pair]) -> int:
    with ShardWriter(out, PICTURES, np.uint8) as pictures:

        def captions() -> Iterator[CorpusEntry]:
            for picture, caption in pairs:
                pictures.add(np.frombuffer(picture, np.uint8))
                yield CorpusEntry(caption)

        write_split(out, CAPTIONS, captions())
        return pictures.documents


def clean_pictures(
    flow: Flow, config: CorpusConfig, exams: EvaluationSets, folder: Path, tallies: dict[str, Tally]
) -> Iterator[Pair]:
    """Adds each source's tally to `tallies`. `folder` has room for them all."""
    if not (sources := config.captioned):
        return
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        closing(Spool(Path(scratch), len(sources))) as spool,
    ):
        readers = [partial(_read, index, source) for index, source in enumerate(sources)]
        for passed in flow.map(readers, partial(_clean, config.picture_side, exams), share=True):
            spool.add(passed)
        for source, tally in zip(sources, spool.tallies, strict=True):
            tally.require_whole(source, config.max_broken)
        spool.seal()
        if not len(spool.rows):
            raise UserError(f"data.captioned: {sources[0]} has {spool.tallies[0].summary()}")
        items = spool.distinct()
        pairs = similar_pictures(spool.signatures(), spool.arrival[items])
        first = clusters(len(items), pairs, SAME_PICTURE)
        items = items[spool.drop_copies(items, first, "looks the same")]
        for index, count in enumerate(spool.count(items)):
            spool.tallies[index].kept = count
            tallies[f"data.captioned.{index}"] = spool.tallies[index]
        for item in items:
            caption, _, picture = spool.content(item).partition(b"\0")
            yield picture, caption.decode()


def _read(index: int, source: str) -> Iterator[Batch]:
    files = list_files(source)
    names = {file.url: file.name for file in files}
    records = (
        (number, RecordOrigin(names[record.place.file], record.place.line), record)
        for number, record in enumerate(source_captioned(files))
    )
    while batch := list(islice(records, BATCH)):
        yield index, batch


def _clean(side: int, exams: EvaluationSets, batch: Batch) -> Passed:
    source, records = batch
    passed = Passed(source, tally := Tally(records=len(records)))
    for number, origin, record in records:
        if isinstance(record, Broken):
            tally.set_aside(record, origin)
            continue
        try:
            picture, file = record.load(side)
        except MissingExtra:
            raise
        except UserError as error:
            tally.set_aside(Broken(record.place, "not a readable picture", str(error)), origin)
            continue
        short, long = sorted(picture.frames.shape[1:3])
        if not (caption := repaired(record.caption)):
            tally.drop("heuristics", "empty caption", origin)
        elif short < SMALLEST_SIDE or long > WIDEST * short:
            tally.drop("heuristics", "a speck or a strip", origin, caption)
        elif place := exams.overlapping(Words(caption)):
            tally.drop("evaluation", "overlap", origin, caption, place)
        else:
            caption, found = scrubbed(caption)
            for kind in found:
                tally.change("scrub", kind)
            content = caption.encode() + b"\0" + file
            # Pictures are numbered through the whole source, so each is a file of its own.
            passed.keep((number, 0), origin, content, perceptual_hash(picture))
    return passed
