"""All that is decided about one document alone, in order."""

from dataclasses import dataclass

from k3.config.data import Source
from k3.data.clean import heuristics, licences
from k3.data.clean.languages import language_of
from k3.data.clean.overlap import EvaluationSets
from k3.data.clean.quality import Classifier
from k3.data.clean.repair import repaired
from k3.data.clean.scrub import scrubbed
from k3.data.clean.words import Words
from k3.data.read.documents import Document
from k3.data.read.files import File
from k3.data.tally import Origin, Step, Tally


@dataclass(frozen=True)
class Cleaner:
    source: Source
    exams: EvaluationSets
    classifier: Classifier | None = None

    def clean(
        self, document: Document, licence_file: File | None, origin: Origin, tally: Tally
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
    ) -> tuple[Step, str, str] | None:
        source = self.source
        if source.domain == "code" and source.licences is not None:
            licence = licences.licence_of(document, licence_file)
            if not licences.allowed(licence, source.licences):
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
        if place := self.exams.overlapping(words):
            return "evaluation", "overlap", place
        return None
