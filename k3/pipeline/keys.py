"""What makes two runs of a stage the same, apart from their parents."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, reduce
from importlib.util import decode_source
from operator import getitem
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue

from k3.config.compute import Precision
from k3.config.inputs import Mark, marked
from k3.config.modules import unpack
from k3.config.recipe import BaseConfig, Recipe
from k3.data.read.files import File, list_files
from k3.lineage.sources import DataSource, SourceFile, public
from k3.pipeline.graph import Stage
from k3.records.manifest import Identity
from k3.records.source import Code, code_of, is_users
from k3.records.storage import digest
from k3.seeds import derive

IMPORT = "import"

Stamp = tuple[object, ...]
"""What changes whenever a file is written, even with the content that it had."""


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
    def importing(cls, source: BaseConfig, name: str = IMPORT) -> Self:
        """An import copies tensors as they are, whatever the recipe and the site."""
        return cls(Stage(name, "base", {}, source), 0, "fp32")

    @property
    def module(self) -> str:
        return f"k3.pipeline.stages.{self.stage.module}"

    @property
    def config(self) -> dict[str, JsonValue]:
        document: dict[str, JsonValue] = self.stage.settings.model_dump(mode="json")
        return document

    def code(self) -> Code:
        named = [
            (at, name) for at, mark, name in marked(self.stage.settings) if mark is Mark.PLUG_IN
        ]
        return code_of(
            [f"{self.module}:run", *(name for _, name in named), *self.layers],
            chosen=set(_texts(self.config)),
            documented=[name for location, name in named if "tools" in location],
        )

    def inputs(self) -> list[DataSource]:
        """The user's files among its settings."""
        return [
            DataSource(
                path=public(path),
                files=[
                    SourceFile(file.name, file.size, _digest(file)) for file in list_files(path)
                ],
            )
            for path in self.paths()
        ]

    def stamps(self) -> dict[str, Stamp]:
        """Of the user's files and modules, by their places."""
        modules = (str(path) for path in users_files(self.code()).values())
        files = (file for path in (*self.paths(), *modules) for file in list_files(path))
        return {public(file.url): _stamp(file) for file in files}

    def identity(self, unread: Collection[str] = ()) -> Identity:
        """A file that stays `unread` counts by its address, which gives no artifact's key."""
        document: Any = self.config
        for (*path, last), mark, value in marked(self.stage.settings):
            parent: Any = reduce(getitem, path, document)
            # A user's files count by what is in them, not by where they lie.
            if mark is Mark.FILES and value not in unread:
                parent[last] = {file.name: _digest(file) for file in list_files(value)}
            elif mark is Mark.UNKEYED:
                parent[last] = None
        # Domains draw their problems in turn, so their order counts.
        order = list(document.get("tasks", ()))
        return Identity(
            settings=digest([self.stage.name, document, order, self.seed, self.precision]),
            source=self.code().digest,
        )

    def paths(self) -> list[str]:
        named = (value for _, mark, value in marked(self.stage.settings) if mark is Mark.FILES)
        return list(dict.fromkeys(named))


def users_files(code: Code) -> dict[str, Path]:
    """Those that are neither k3's nor installed."""
    return {
        name: path
        for name, path in code.files.items()
        if not name.startswith("k3/") and is_users(path.parents[name.count("/")])
    }


def own_modules(recipe: Recipe) -> dict[str, Path]:
    """All of the user's code that the recipe can reach, in whole modules."""
    named = (name for _, mark, name in marked(recipe) if mark is Mark.PLUG_IN)
    return users_files(code_of(name.partition(":")[0] for name in named))


def bundled(recipe: Recipe) -> Recipe:
    """With the user's modules inside it, for machines that cannot see them."""
    texts = {name: decode_source(path.read_bytes()) for name, path in own_modules(recipe).items()}
    return recipe.model_copy(update={"modules": recipe.modules | texts})


def admit_code(recipe: Recipe | None) -> None:
    """Lets this process run the code that a recipe brings or trusts."""
    if recipe:
        unpack(recipe.modules)
    if recipe and recipe.base and recipe.base.trust_remote_code:
        from k3.checkpoint.hub import TRUST

        os.environ[TRUST] = "1"


def _texts(value: JsonValue) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)


def _stamp(file: File) -> Stamp:
    if "://" in file.url:
        return file.size, file.checksum
    status = Path(file.url).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _digest(file: File) -> str:
    """A process reads a local file again only if it has been touched since."""
    if "://" in file.url:
        return file.digest()
    return _digest_at(file, (*_stamp(file), Path(file.url).stat().st_ctime_ns))


@cache
def _digest_at(file: File, stamp: Stamp) -> str:
    return file.digest()
