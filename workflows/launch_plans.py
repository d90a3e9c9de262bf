"""A form for each built-in recipe that fits the site, with the overrides that it needs there.

Every workflow also has Flyte's default launch plan.
"""

from flytekit import LaunchPlan
from flytekit.models.interface import Parameter

from k3.config.load import BUILT_IN
from k3.pipeline.checks import adaptations
from k3.tasks.task import SITE
from k3.workflows.lifecycle import lifecycle

for recipe in sorted((BUILT_IN / "recipes").glob("*.yaml")):
    if (sets := adaptations(recipe.stem, SITE)) is None:
        continue
    defaults = {"recipe": recipe.stem, "sets": sets}
    plan = LaunchPlan.get_or_create(lifecycle, f"k3.{recipe.stem}", defaults)
    # Flyte forgets the description of an input that a launch plan gives a default.
    form = plan.parameters.parameters
    for name in defaults:
        form[name] = Parameter(lifecycle.interface.inputs[name], form[name].default, False)
