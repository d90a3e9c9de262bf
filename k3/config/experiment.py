"""An experiment: arms that differ in parts of one recipe, and how they are trained and measured."""

import copy
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt

from k3.config.document import Node
from k3.config.inputs import Files, anchor_files
from k3.config.load import extended, layers, recipe_of, validate
from k3.config.recipe import Recipe
from k3.config.section import Section
from k3.config.supervised import SFTConfig

Changes = dict[str, JsonValue]
Rates = tuple[PositiveFloat, ...]


class Measures(Section):
    text_bytes: PositiveInt = 32_000
    """Of a base model: about how much of each kind of text it reads."""
    other_text: Files | None = None
    """Text of another kind than the corpus; null is the English prose that scikit-learn ships."""
    problems: PositiveInt = 200
    """Of a later model: its problems in each domain and split."""


class Arm(Section):
    recipe: Changes = {}
    """What it changes in the recipe."""
    until: str | None = None
    """Its own `until`. Besides a recipe's stages there are `more-sft` and `average`."""
    lr: Rates | None = None
    """Its own `lr`."""
    rounded: bool = False
    """Whether its routed experts are measured in MXFP4 and MXFP8, however they were trained."""


class Rung(Section):
    recipe: Changes = {}
    """What it changes in the recipe, before an arm does."""
    flops: PositiveFloat | None = None
    """Its own `flops`."""
    lr: Rates | None = None
    """Its own `lr`, unless an arm has one."""


class Experiment(Section):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")
    """Names the MLflow experiment."""
    recipe: Changes
    """A recipe, most often `extends` and a few keys."""
    until: str = "pretrain-4"
    """The stage whose model is measured."""
    flops: PositiveFloat | None = None
    """What pretraining spends in every arm; null is what it spends in the first."""
    lr: Rates = ()
    """Learning rates of the `until` stage to try in each arm; empty keeps the recipe's."""
    seeds: PositiveInt = 3
    """Trials of each arm at its best learning rate."""
    seeds_from: str = "pretrain-1"
    """The first stage that differs from seed to seed. FLOPs count from here."""
    measures: Measures = Measures()
    """What a trial is measured on."""
    arms: Annotated[dict[str, Arm], Field(min_length=1)] = {"k3": Arm()}
    """By name. The others are compared with the first."""
    rungs: tuple[Rung, ...] = ()
    """Of `scaling`: sizes, smallest first. The last is predicted from the others."""


class Trial(Section):
    """What a run of an experiment has besides its recipe."""

    until: str
    seed: int
    seeds_from: str
    measures: Measures
    like: str
    """The first arm's `until`, which decides the domains and the effort that are measured."""
    rounded: bool = False
    more_sft: SFTConfig | None = None


class ExperimentFile:
    """An experiment's file, whose parts of recipes remember where they were written."""

    def __init__(self, name_or_path: str, sets: Iterable[str] = ()) -> None:
        self.root = layers(name_or_path, "experiment", sets)
        anchor_files(self.root, validate(self.root, Experiment))
        self.experiment = validate(self.root, Experiment)

    def recipe(self, arm: str, rung: int | None) -> Recipe:
        root = extended(copy.deepcopy(self.at("recipe")), "recipe", ())
        for path in (("rungs", str(rung), "recipe"), ("arms", arm, "recipe")):
            if changes := self.root.find(path):
                root.override(copy.deepcopy(changes))
        return recipe_of(root).model_copy(update={"name": self.experiment.name})

    def at(self, *path: str) -> Node:
        """The value, or the nearest one above it that was written."""
        return self.root.find(path) or self.at(*path[:-1])
