"""Which licence a piece of code is under."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import PurePosixPath

from k3.data.read.documents import Document, file_documents
from k3.data.read.files import File

UNKNOWN = "unknown"
HEADER = 3000

_TAG = re.compile(r"SPDX-License-Identifier:[ \t]*([\w.+() -]*[\w+)])", re.IGNORECASE)
_LICENCE_FILE = re.compile(r"(licen[sc]e|copying|unlicense)([-.][\w.-]*)?", re.IGNORECASE)
# In order: the restrictive ones quote each other, and some add clauses to a permissive text.
_PHRASES = {
    "mozilla public license": "MPL-2.0",
    "eclipse public license": "EPL",
    "gnu affero general public": "AGPL-3.0",
    "gnu lesser general public": "LGPL",
    "gnu library general public": "LGPL",
    "gnu general public license": "GPL",
    "server side public license": "SSPL-1.0",
    "business source license": "BUSL-1.1",
    "commons clause": "Commons-Clause",
    "attribution noncommercial": "CC-BY-NC",
    "attribution sharealike": "CC-BY-SA",
    "proprietary and confidential": "proprietary",
    "apache license version 2": "Apache-2.0",
    "boost software license": "BSL-1.0",
    "permission is hereby granted free of charge": "MIT",
    "mit license": "MIT",
    "all advertising materials mentioning": "BSD-4-Clause",
    "to endorse or promote products derived": "BSD-3-Clause",
    "redistribution and use in source and binary forms": "BSD-2-Clause",
    "distribute this software for any purpose with or without fee": "ISC",
    "python software foundation license": "PSF-2.0",
    "free and unencumbered software": "Unlicense",
    "cc0 1 0": "CC0-1.0",
    "altered source versions must be plainly marked": "Zlib",
}


def licence_of(document: Document, nearest: File | None) -> str:
    """Its own header counts first, then its record, then the nearest licence file above it."""
    stated = identify(document.text) or document.licence.strip()
    return stated or (_licence_in(nearest) if nearest else UNKNOWN)


def identify(text: str) -> str:
    if tag := _TAG.search(text, 0, HEADER):
        return tag[1][:80]
    words = " ".join(re.findall(r"[a-z0-9]+", text[:HEADER].lower()))
    return next((name for phrase, name in _PHRASES.items() if f" {phrase}" in f" {words}"), "")


def allowed(licence: str, names: Collection[str]) -> bool:
    """`licence` may be an SPDX expression. One with brackets and AND needs all that it names."""
    known = {name.lower() for name in names}
    text = re.sub(r" with \S+|[()]", "", licence.lower())
    choices = [text] if "(" in licence and " and " in text else text.split(" or ")
    return any({n.strip() for n in re.split(" and | or ", choice)} <= known for choice in choices)


def licence_files(files: Iterable[File]) -> dict[PurePosixPath, File]:
    """By their folder."""
    paths = ((PurePosixPath(file.name), file) for file in files)
    return {
        path.parent: file
        for path, file in paths
        if _LICENCE_FILE.fullmatch(path.name) and file.suffix not in (".py", ".js", ".go", ".rs")
    }


@lru_cache(maxsize=256)
def _licence_in(file: File) -> str:
    first = next(file_documents(file), None)
    return (identify(first.text) if isinstance(first, Document) else "") or "unrecognised"
