"""A form for each built-in recipe. Every workflow also has Flyte's default launch plan."""

from flytekit import LaunchPlan
from flytekit.models.interface import Parameter

from k3.config.load import BUILT_IN
from k3.workflows.lifecycle import lifecycle

for recipe in sorted((BUILT_IN / "recipes").glob("*.yaml")):
    plan = LaunchPlan.get_or_create(lifecycle, f"k3.{recipe.stem}", {"recipe": recipe.stem})
    # Flyte forgets the description of an input that a launch plan gives a default.
    form = plan.parameters.parameters
    form["recipe"] = Parameter(lifecycle.interface.inputs["recipe"], form["recipe"].default, False)
