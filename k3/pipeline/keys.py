"""What makes two runs of a stage the same, apart from their parents."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from k3.config.compute import Precision
from k3.config.inputs import Mark, marked
from k3.config.recipe import BaseConfig, Recipe
from k3.data.read.files import list_files
from k3.lineage.sources import DataSource, SourceFile, public
from k3.pipeline.graph import Stage
from k3.records.manifest import Identity
from k3.records.source import closure
from k3.records.storage import digest, file_digests
from k3.seeds import derive

IMPORT = "import"


@dataclass(frozen=True)
class KeyedStage:
    """A stage with all else that decides its result."""

    stage: Stage
    seed: int
    precision: Precision
    layers: tuple[str, ...] = ()
    """The plug-in layers of the model that it inherits."""

    @classmethod
    def of(cls, stage: Stage, recipe: Recipe, precision: Precision) -> Self:
        if stage.kind == "base":
            return cls.importing(stage.settings, stage.name)
        inherits = recipe.model if "model" in stage.parents else None
        own = (inherits.attention, inherits.mlp) if inherits else ()
        return cls(stage, derive(recipe.seed, stage.name), precision, tuple(filter(None, own)))

    @classmethod
    def importing(cls, source: BaseConfig | Path, name: str = IMPORT) -> Self:
        """An import copies tensors as they are, whatever the recipe and the site."""
        settings = BaseConfig(path=str(source)) if isinstance(source, Path) else source
        return cls(Stage(name, "base", {}, settings), 0, "fp32")

    @property
    def module(self) -> str:
        return f"k3.pipeline.stages.{self.stage.module}"

    @property
    def config(self) -> dict[str, JsonValue]:
        document: dict[str, JsonValue] = self.stage.settings.model_dump(mode="json")
        return document

    def sources(self) -> dict[str, Path]:
        named = (value for _, mark, value in marked(self.stage.settings) if mark is Mark.PLUG_IN)
        return closure([self.module, *(name.partition(":")[0] for name in (*named, *self.layers))])

    def inputs(self) -> list[DataSource]:
        """The user's files among its settings."""
        settings = self.stage.settings
        paths = [value for _, mark, value in marked(settings) if mark is Mark.FILES]
        return [
            DataSource(
                path=public(path),
                files=[
                    SourceFile(file.name, file.size, file.digest()) for file in list_files(path)
                ],
            )
            for path in dict.fromkeys(paths)
        ]

    def identity(self, unread: Collection[str] = ()) -> Identity:
        """A file that stays `unread` counts by its address, which gives no artifact's key."""
        settings = _by_content(self.stage.settings, unread)
        return Identity(
            settings=digest([self.stage.name, settings, self.seed, self.precision]),
            source=digest(file_digests(self.sources().items())),
        )


def _by_content(setting: object, unread: Collection[str]) -> object:
    """A user's files count by what is in them, not by where they lie."""
    document: Any = [to_jsonable_python(setting)]
    for (*path, last), mark, value in marked([setting]):
        parent: Any = reduce(getitem, path, document)
        if mark is Mark.FILES and value not in unread:
            parent[last] = {file.name: file.digest() for file in list_files(value)}
        elif mark is Mark.UNKEYED:
            parent[last] = None
    return document[0]
