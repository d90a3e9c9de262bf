"""All that is decided about one document alone: its language, its licence and the rules."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from k3.config.data import Source
from k3.config.section import needs_extra
from k3.data.clean import quality as heuristics
from k3.data.clean.dedup import EvaluationSets, Words, repaired
from k3.data.clean.quality import Classifier
from k3.data.clean.scrub import scrubbed
from k3.data.read.documents import Document, file_documents
from k3.data.read.files import File
from k3.data.report import CleaningStep, RecordOrigin, Tally
from k3.errors import UserError

# Which language a text is in, by CLD2.

SAMPLE = 2**14
_MODERN = {"iw": "he", "jw": "jv", "zh-Hant": "zh", "un": "unknown"}


def language_of(text: str) -> str:
    cld2, middle = _cld2(), max(0, (len(text) - SAMPLE) // 2)
    try:
        reliable, _, found = cld2.detect(text[middle : middle + SAMPLE], isPlainText=True)
    except cld2.error:  # It refuses text with non-characters.
        return "unknown"
    code: str = found[0][1] if reliable else "un"
    return _MODERN.get(code, code)


def check_languages(codes: Iterable[str], key: str) -> None:
    for code in codes:
        if code not in {"unknown", *(_MODERN.get(c, c) for _, c in _cld2().LANGUAGES)}:
            raise UserError(f"{key}: `{code}` is no language code, such as en, de or zh")


def _cld2() -> Any:
    with needs_extra("data", "filtering by language"):
        import pycld2

    return pycld2


# Which licence a piece of code is under.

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


# All that is decided about one document alone, in order.


@dataclass(frozen=True)
class Cleaner:
    source: Source
    evaluation_sets: EvaluationSets
    classifier: Classifier | None = None

    def clean(
        self, document: Document, licence_file: File | None, origin: RecordOrigin, tally: Tally
    ) -> tuple[str, Words] | None:
        """None if it is dropped, which `tally` is told."""
        if self.source.domain != "code":  # There, markup is what is to be learnt.
            document = document.extracted()
        text = repaired(document.text)
        if not text or text.isspace():
            tally.drop("read", "empty, or not text", origin)
            return None
        if text != document.text:
            tally.change("repair", "repaired")
        words = Words(text)
        if fault := self._fault(document, licence_file, text, words):
            step, reason, note = fault
            tally.drop(step, reason, origin, text, note)
            return None
        if self.source.scrub:
            text, found = scrubbed(text)
            for kind in found:
                tally.change("scrub", kind)
            if found:
                words = Words(text)
        return text, words

    def _fault(
        self, document: Document, licence_file: File | None, text: str, words: Words
    ) -> tuple[CleaningStep, str, str] | None:
        source = self.source
        if source.domain == "code" and source.licences is not None:
            licence = licence_of(document, licence_file)
            if not allowed(licence, source.licences):
                return "licence", "not among the licences", licence
        if source.languages and (language := language_of(text)) not in source.languages:
            return "language", language, ""
        english = source.languages == ("en",)
        if reason := heuristics.fault(source.domain, text, words, english=english):
            return "heuristics", reason, ""
        if source.quality and self.classifier:
            score = self.classifier.probability(words)
            if score < source.quality.threshold:
                return "quality", "low score", f"{score:.2f}"
        if place := self.evaluation_sets.overlapping(words):
            return "evaluation", "overlap", place
        return None
