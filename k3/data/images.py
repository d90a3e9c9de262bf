"""From a recipe's images and videos to distinct captioned images."""

import posixpath
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from k3.chat.images import MAX_FRAMES, MAX_PIXELS, png_bytes, read_image
from k3.config.data import CorpusConfig
from k3.config.section import MissingExtra, needs_extra
from k3.data.clean.dedup import (
    SAME_IMAGE,
    EvaluationSets,
    Words,
    clusters,
    perceptual_hash,
    repaired,
    similar_images,
)
from k3.data.clean.scrub import scrubbed
from k3.data.corpus import CorpusEntry, write_split
from k3.data.flow import Flow
from k3.data.read import files as limits
from k3.data.read.documents import Document, file_documents
from k3.data.read.fields import Broken, FileRecord, Place
from k3.data.read.files import File, list_files
from k3.data.read.records import file_records, holds_records, parsed
from k3.data.report import RecordOrigin, Tally
from k3.data.selection import Passed, Spool
from k3.data.shards import CAPTIONS, IMAGES, ShardWriter
from k3.errors import UserError
from k3.records.message import Image

STILLS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")
# The container is named and never probed: some formats are lists of other files and addresses.
VIDEOS = {".mp4": "mov", ".mov": "mov", ".mkv": "matroska", ".webm": "matroska", ".avi": "avi"}
MEDIA_KEYS = ("file_name", "filename", "image", "video", "image_path", "path", "file")
CAPTION_KEYS = ("caption", "text", "description")
BATCH = 32
SMALLEST_SIDE, WIDEST = 8, 20


@dataclass(frozen=True)
class Captioned:
    place: Place
    media: File | bytes
    caption: str

    def load(self, side: int) -> tuple[Image, bytes]:
        """At most `side` pixels a side, and as a file: the user's own where that will do."""
        raw = self.media
        if isinstance(raw, File) and raw.suffix in VIDEOS:
            image = _fitted(_video_frames(raw), side)
            return image, png_bytes(image)
        if isinstance(raw, File):
            with raw.open() as stream:
                raw = stream.read(limits.RECORD_SIZE + 1)
        if len(raw) > limits.RECORD_SIZE:
            raise UserError(limits.TOO_LARGE)
        image = read_image(raw)
        if max(image.frames.shape[1:3]) <= side:
            return image, raw
        image = _fitted(list(image.frames), side)
        return image, png_bytes(image)


CaptionedFile = tuple[bytes, str]
"""An image's file, and its caption."""
ImageRecords = tuple[int, list[tuple[int, RecordOrigin, Captioned | Broken]]]


def write_images(out: Path, pairs: Iterable[CaptionedFile]) -> int:
    with ShardWriter(out, IMAGES, np.uint8) as images:

        def captions() -> Iterator[CorpusEntry]:
            for image, caption in pairs:
                images.add(np.frombuffer(image, np.uint8))
                yield CorpusEntry(caption)

        write_split(out, CAPTIONS, captions())
        return images.documents


def clean_images(
    flow: Flow,
    config: CorpusConfig,
    evaluation_sets: EvaluationSets,
    folder: Path,
    tallies: dict[str, Tally],
) -> Iterator[CaptionedFile]:
    """Adds each source's tally to `tallies`. `folder` has room for them all."""
    if not (sources := config.captioned):
        return
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        closing(Spool(Path(scratch), len(sources))) as spool,
    ):
        readers = [partial(_read, index, source) for index, source in enumerate(sources)]
        for passed in flow.map(
            readers, partial(_clean, config.picture_side, evaluation_sets), share=True
        ):
            spool.add(passed)
        for source, tally in zip(sources, spool.tallies, strict=True):
            tally.require_whole(source, config.max_broken)
        spool.seal()
        if not len(spool.rows):
            raise UserError(f"data.captioned: {sources[0]} has {spool.tallies[0].summary()}")
        items = spool.distinct()
        pairs = similar_images(spool.signatures(), spool.arrival[items])
        first = clusters(len(items), pairs, SAME_IMAGE)
        items = items[spool.drop_copies(items, first, "looks the same")]
        for index, count in enumerate(spool.count(items)):
            spool.tallies[index].kept = count
            tallies[f"data.captioned.{index}"] = spool.tallies[index]
        for item in items:
            caption, _, image = spool.content(item).partition(b"\0")
            yield image, caption.decode()


def _read(index: int, source: str) -> Iterator[ImageRecords]:
    files = list_files(source)
    names = {file.url: file.name for file in files}
    records = (
        (number, RecordOrigin(names[record.place.file], record.place.line), record)
        for number, record in enumerate(source_captioned(files))
    )
    while batch := list(islice(records, BATCH)):
        yield index, batch


def _clean(side: int, evaluation_sets: EvaluationSets, batch: ImageRecords) -> Passed:
    source, records = batch
    passed = Passed(source, tally := Tally(records=len(records)))
    for number, origin, record in records:
        if isinstance(record, Broken):
            tally.set_aside(record, origin)
            continue
        try:
            image, file = record.load(side)
        except MissingExtra:
            raise
        except UserError as error:
            tally.set_aside(Broken(record.place, "not a readable image", str(error)), origin)
            continue
        short, long = sorted(image.frames.shape[1:3])
        if not (caption := repaired(record.caption)):
            tally.drop("heuristics", "empty caption", origin)
        elif short < SMALLEST_SIDE or long > WIDEST * short:
            tally.drop("heuristics", "a speck or a strip", origin, caption)
        elif place := evaluation_sets.overlapping(Words(caption)):
            tally.drop("evaluation", "overlap", origin, caption, place)
        else:
            caption, found = scrubbed(caption)
            for kind in found:
                tally.change("scrub", kind)
            content = caption.encode() + b"\0" + file
            # Images are numbered through the whole source, so each is a file of its own.
            passed.keep((number, 0), origin, content, perceptual_hash(image))
    return passed


def source_captioned(listed: list[File]) -> Iterator[Captioned | Broken]:
    """A `.txt` of the same name beside each image, or else the records of tables."""
    files = {file.name: file for file in listed}
    media = [file for file in files.values() if file.suffix in (*STILLS, *VIDEOS)]
    stems = {posixpath.splitext(file.name)[0] for file in media}
    # Downloaders leave a `.json` of metadata beside each image.
    tables = [
        f for f in files.values() if holds_records(f) and posixpath.splitext(f.name)[0] not in stems
    ]
    for file in media:
        stem = posixpath.splitext(file.name)[0]
        names = (f"{start}{end}" for start in (stem, file.name) for end in (".txt", ".TXT"))
        if beside := next(filter(None, map(files.get, names)), None):
            text = next(file_documents(beside))
            place = Place(file.url, 1)
            yield Captioned(place, file, text.text.strip()) if isinstance(text, Document) else text
        elif not tables:
            yield Broken(Place(file.url, 1), "no caption", f"there is no {stem}.txt")
    for table in tables:
        records = file_records(table, (*MEDIA_KEYS, *CAPTION_KEYS))
        yield from parsed(records, partial(_captioned, files, table), "no image or caption")


def _captioned(files: Mapping[str, File], table: File, record: FileRecord) -> Captioned:
    media, caption = record.get(*MEDIA_KEYS), record.text(*CAPTION_KEYS).strip()
    if isinstance(media, dict):
        media = media.get("bytes") or media.get("path")
    if not isinstance(media, str | bytes) or not record.fields.keys() & set(CAPTION_KEYS):
        raise record.lacks("`file_name` and `caption`")
    if isinstance(media, bytes):
        return Captioned(record.place, media, caption)
    # Only the source's own files are in the stage's key, and only they are the user's to give.
    name = posixpath.normpath(PurePosixPath(table.name).parent / media.strip().replace("\\", "/"))
    if name not in files:
        raise UserError(f"{media} is not among the source's files; name the folder that holds both")
    return Captioned(record.place, files[name], caption)


def _video_frames(file: File) -> list[NDArray[np.uint8]]:
    """From the middle of each of four equal stretches."""
    with needs_extra("data", "reading video"):
        import av

    frames = []
    try:
        with file.open() as raw, av.open(raw, "r", format=VIDEOS[file.suffix]) as container:
            if not container.streams.video:
                raise UserError("it has no video stream")
            if (video := container.streams.video[0]).width * video.height > MAX_PIXELS:
                raise UserError(f"{video.width}x{video.height} is more than {MAX_PIXELS:,} pixels")
            for part in range(MAX_FRAMES if container.duration else 1):
                at = (container.start_time or 0) + (container.duration or 0) * (
                    part + 0.5
                ) / MAX_FRAMES
                container.seek(int(at))
                frame: Any = None
                for frame in container.decode(video):
                    if frame.time is None or frame.time >= at / av.time_base:
                        break
                if frame is None:
                    raise UserError("it has no frame")
                pixels = frame.to_ndarray(format="rgb24", width=video.width, height=video.height)
                frames.append(np.rot90(pixels, round(frame.rotation / 90)))
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"not a readable video: {error.strerror}") from None
    return frames


def _fitted(frames: list[NDArray[np.uint8]], side: int) -> Image:
    images = [PIL.Image.fromarray(frame) for frame in frames]
    for image in images:
        image.thumbnail((side, side))
    return Image(np.stack([np.asarray(image) for image in images]))
