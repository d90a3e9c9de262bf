"""What pretraining reads, and how it is cleaned."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from k3.config.client import LanguageModelConfig
from k3.config.inputs import STANDARD_LIBRARY, UNKEYED, Files
from k3.config.section import Section

TextDomain = Literal["general", "web", "code", "math", "knowledge"]
TEXT_DOMAINS: tuple[TextDomain, ...] = get_args(TextDomain)
ColumnRole = Literal[
    "text", "messages", "system", "history", "prompt", "context", "completion", "reasoning",
    "chosen", "rejected", "label", "tools", "tool_calls", "effort", "answer", "solution", "choices",
    "documents", "tests", "code", "entry_point", "ignore",
]  # fmt: skip
Columns = dict[str, ColumnRole]
"""The role of each column or key that k3 would not know by its name."""
PERMISSIVE = (
    *("MIT", "MIT-0", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "0BSD", "ISC", "Zlib"),
    *("BSL-1.0", "PSF-2.0", "Python-2.0", "Unlicense", "CC0-1.0"),
)
STYLES = (
    "an encyclopedia article, formal and precise",
    "a textbook, which explains one step at a time",
    "a teacher who uses plain words and short sentences",
)


class QualityConfig(Section):
    good: Files
    """Documents of the kind to keep."""
    bad: Files
    """Documents of the kind to drop."""
    threshold: float = Field(0.5, gt=0, lt=1)
    """The least probability of being good that a document is kept with."""


class Source(Section):
    path: Files
    """A file, a folder, a glob, or an fsspec URL such as `s3://…` or `hf://datasets/…`."""
    domain: TextDomain = "general"
    """Chooses the heuristic rules (`general` has none), and the rate in a phase."""
    field: str | None = Field(None, min_length=1)
    """The key or column that holds the text; null looks for `text`, `content` and the like."""
    columns: Columns = {}
    """Column names, each with its role: several as `text` are joined, and `ignore` is not read."""
    languages: tuple[str, ...] = ()
    """ISO 639-1 codes of the languages to keep; empty keeps all."""
    licences: tuple[str, ...] | None = (*PERMISSIVE, "unknown")
    """Of `code`: the SPDX names to keep, with `unknown` for none stated; null keeps all."""
    quality: QualityConfig | None = None
    """Examples on which to train a classifier for this source."""
    scrub: bool = True
    """Whether personal data and secrets are replaced."""

    @property
    def roles(self) -> Columns:
        """`columns`, with `field`."""
        return self.columns | ({self.field: "text"} if self.field else {})


class RephraseConfig(Section):
    model: LanguageModelConfig
    """Writes the new text."""
    judge: LanguageModelConfig | None = None
    """Must also agree that a rephrased chunk is faithful."""
    domains: tuple[TextDomain, ...] = Field(("knowledge", "math"), min_length=1)
    """Whose training documents are rephrased."""
    styles: tuple[str, ...] = Field(STYLES, min_length=1)
    """Each completes "in the style of", and gives one more version of a document."""
    documents: PositiveInt | None = None
    """Rephrase a seeded sample of at most this many."""
    chunk_characters: int = Field(2000, ge=100)
    """The most that one request rephrases."""
    memo: Annotated[str | None, UNKEYED] = Field(None, min_length=1)
    """A folder or URL that every worker reaches, for answers so far; null is `$K3_HOME/memo`."""


class TokenShards(Section):
    path: Files
    """Flat arrays of ids of `data.tokenizer`: `.npy`, or raw `.bin`, `.ds` and `.tokens`."""
    separator: NonNegativeInt
    """The id that stands between documents."""
    dtype: Literal["uint16", "uint32"] | None = None
    """Of raw files."""
    domain: TextDomain = "general"
    """Chooses the rate in a phase."""


class CorpusConfig(Section):
    """What the `data` stage reads."""

    text: Files | None = None
    """Short for one source of the domain `general`. With no source at all it is `python-stdlib`."""
    sources: tuple[Source, ...] = ()
    """Of two duplicates, the one in the earlier source stays."""
    max_broken: float = Field(0.01, ge=0, le=1)
    """The share of a source's records that may be broken and set aside."""
    evaluation_sets: tuple[Files, ...] = ()
    """Whatever shares 13 words in a row with one of their records is removed, from SFT too."""
    near_duplicates: float | None = Field(0.75, ge=0.5, le=1)
    """The estimated Jaccard similarity from which a document is removed; null removes none."""
    max_bytes: PositiveInt | None = None
    """Keep a seeded sample of documents of at most this total size."""
    held_out: float = Field(0.02, gt=0, le=0.25)
    """Share of the documents in the validation split, and again in the test split."""
    rephrase: RephraseConfig | None = None
    """Adds rephrased versions of training documents."""
    drills: NonNegativeInt = 0
    """Generated documents of 200 arithmetic facts each, for `pretrain.phases.N.drill_tokens`."""
    pictures: Literal["digits"] | None = None
    """Captioned images that ship with k3: scikit-learn's handwritten digits, or none."""
    captioned: tuple[Files, ...] = ()
    """Folders of images and videos with captions."""
    picture_side: int = Field(3584, ge=28, le=3584)
    """Larger images and frames are scaled down to this many pixels a side."""
    drawings: NonNegativeInt = 0
    """Images to render from generated code, captioned with it and with coordinates."""

    @property
    def named_sources(self) -> dict[str, Source]:
        """By their keys in the recipe."""
        text = self.text or (None if self.sources else STANDARD_LIBRARY)
        listed = {f"data.sources.{index}": source for index, source in enumerate(self.sources)}
        return ({"data.text": Source(path=text)} if text else {}) | listed

    @property
    def has_pictures(self) -> bool:
        return bool(self.pictures or self.captioned or self.drawings)

    @model_validator(mode="after")
    def _rephrases_something(self) -> Self:
        present = {source.domain for source in self.named_sources.values()}
        if self.rephrase and not present & set(self.rephrase.domains):
            raise ValueError(
                f"rephrase.domains names none of the sources' domains: {', '.join(sorted(present))}"
            )
        return self


class DataConfig(CorpusConfig):
    tokenizer: Files | None = None
    """A byte-level BPE's `tokenizer.json`, or its folder, in place of a newly trained one."""
    tokens: tuple[TokenShards, ...] = ()
    """Text that is tokenised already. It is trained on as it is, beside the sources."""

    @property
    def corpus(self) -> CorpusConfig:
        """With the default source spelt out, so that its content is in the stage's key."""
        own = {key: getattr(self, key) for key in CorpusConfig.model_fields}
        return CorpusConfig(
            **own | ({} if self.text or self.sources else {"text": STANDARD_LIBRARY})
        )

    @property
    def domains(self) -> set[TextDomain]:
        return {s.domain for s in self.named_sources.values()} | {t.domain for t in self.tokens}

    @model_validator(mode="after")
    def _tokens_have_a_meaning(self) -> Self:
        if self.tokens and not self.tokenizer:
            raise ValueError("tokens needs the tokenizer that made them")
        if self.tokens and not (self.text or self.sources):
            raise ValueError("tokens needs some text or sources too, to validate and evaluate on")
        return self


class Inputs(Section):
    """Files that a stage takes from another's section. A bare path would be keyed by its name."""

    paths: tuple[Files, ...]
