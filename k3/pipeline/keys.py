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
from k3.config.recipe import Recipe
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
        own = (recipe.model.attention, recipe.model.mlp) if "model" in stage.parents else ()
        return cls(stage, derive(recipe.seed, stage.name), precision, tuple(filter(None, own)))

    @classmethod
    def importing(cls, source: Path) -> Self:
        """An import copies tensors as they are, whatever the recipe and the site."""
        return cls(Stage(IMPORT, "import_checkpoint", {}, {"source": source}), 0, "fp32")

    @property
    def module(self) -> str:
        return f"k3.pipeline.stages.{self.stage.module}"

    @property
    def config(self) -> dict[str, JsonValue]:
        return {name: to_jsonable_python(value) for name, value in self.stage.settings.items()}

    def sources(self) -> dict[str, Path]:
        named = (value for _, mark, value in marked(self.stage.settings) if mark is Mark.PLUG_IN)
        return closure([self.module, *(name.partition(":")[0] for name in (*named, *self.layers))])

    def inputs(self) -> list[DataSource]:
        """The user's files among its settings."""
        settings = self.stage.settings
        paths = [value for _, mark, value in marked(settings) if mark is Mark.FILES]
        paths += (str(value) for value in settings.values() if isinstance(value, Path))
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
        settings = {name: _by_content(v, unread) for name, v in self.stage.settings.items()}
        return Identity(
            settings=digest([self.stage.name, settings, self.seed, self.precision]),
            source=digest(file_digests(self.sources().items())),
        )


def _by_content(setting: object, unread: Collection[str]) -> object:
    """A user's files count by what is in them, not by where they lie."""
    if isinstance(setting, Path):
        return file_digests((file.name, file) for file in setting.iterdir() if file.is_file())
    document: Any = [to_jsonable_python(setting)]
    for (*path, last), mark, value in marked([setting]):
        parent: Any = reduce(getitem, path, document)
        if mark is Mark.FILES and value not in unread:
            parent[last] = {file.name: file.digest() for file in list_files(value)}
        elif mark is Mark.UNKEYED:
            parent[last] = None
    return document[0]
