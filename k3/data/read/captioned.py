"""Pictures and videos with captions."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from k3.chat.pictures import MAX_FRAMES, MAX_PIXELS, png_bytes, read_picture
from k3.config.extras import needs_extra
from k3.data.read import limits
from k3.data.read.documents import Document, file_documents
from k3.data.read.files import File
from k3.data.read.record import Broken, Place, Record
from k3.data.read.records import file_records, holds_records, parsed
from k3.errors import UserError
from k3.records.message import Picture

STILLS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")
# The container is named and never probed: some formats are lists of other files and addresses.
VIDEOS = {".mp4": "mov", ".mov": "mov", ".mkv": "matroska", ".webm": "matroska", ".avi": "avi"}
MEDIA_KEYS = ("file_name", "filename", "image", "video", "image_path", "path", "file")
CAPTION_KEYS = ("caption", "text", "description")


@dataclass(frozen=True)
class Captioned:
    place: Place
    media: File | bytes
    caption: str

    def load(self, side: int) -> tuple[Picture, bytes]:
        """At most `side` pixels a side, and as a file: the user's own where that will do."""
        raw = self.media
        if isinstance(raw, File) and raw.suffix in VIDEOS:
            picture = _fitted(_video_frames(raw), side)
            return picture, png_bytes(picture)
        if isinstance(raw, File):
            with raw.open() as stream:
                raw = stream.read(limits.RECORD_SIZE + 1)
        if len(raw) > limits.RECORD_SIZE:
            raise UserError(limits.TOO_LARGE)
        picture = read_picture(raw)
        if max(picture.frames.shape[1:3]) <= side:
            return picture, raw
        picture = _fitted(list(picture.frames), side)
        return picture, png_bytes(picture)


def source_captioned(listed: list[File]) -> Iterator[Captioned | Broken]:
    """A `.txt` of the same name beside each picture, or else the records of tables."""
    files = {file.name: file for file in listed}
    media = [file for file in files.values() if file.suffix in (*STILLS, *VIDEOS)]
    stems = {posixpath.splitext(file.name)[0] for file in media}
    # Downloaders leave a `.json` of metadata beside each picture.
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
        yield from parsed(records, partial(_captioned, files, table), "no picture or caption")


def _captioned(files: Mapping[str, File], table: File, record: Record) -> Captioned:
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


def _fitted(frames: list[NDArray[np.uint8]], side: int) -> Picture:
    images = [Image.fromarray(frame) for frame in frames]
    for image in images:
        image.thumbnail((side, side))
    return Picture(np.stack([np.asarray(image) for image in images]))
