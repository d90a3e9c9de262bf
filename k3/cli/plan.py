"""Check a recipe, and show its stages and the model's size without running anything."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass

from k3.cli.options import add_json, add_recipe, print_json
from k3.config import load_recipe, load_site
from k3.config.recipe import Recipe
from k3.launch.report import console, table

# An fp32 weight, its gradient and Muon's momentum. AdamW's few tensors have a second moment too.
TRAINING_BYTES = 12


@dataclass(frozen=True)
class Estimate:
    parameters: dict[str, int]
    memory: dict[str, int]
    flops: dict[str, float]


def configure(parser: ArgumentParser) -> None:
    add_recipe(parser)
    add_json(parser)


def execute(args: Namespace) -> None:
    from k3.launch.planning import cached, plan_lifecycle

    recipe = load_recipe(args.recipe, args.sets)
    plan = plan_lifecycle(recipe, load_site(args.site))
    keys, size = {name: found.key for name, found in cached(plan).items()}, estimate(recipe)
    parents = {name: [*step.stage.parents.values()] for name, step in plan.steps().items()}
    if args.json:
        stages = [
            {"name": name, "key": keys.get(name), "cached": name in keys, "parents": after}
            for name, after in parents.items()
        ]
        print_json({"recipe": recipe.name, "stages": stages, **vars(size)})
        return
    rows = table("stage", "state", "after")
    for name, after in parents.items():
        shown = after if len(after) <= 2 else [after[0], f"{len(after) - 1} more"]
        rows.add_row(name, "cached" if name in keys else "to run", ", ".join(shown))
    out = console()
    out.print(rows)
    for title, figures, units in (
        ("parameters", size.parameters, ("", "K", "M", "B", "T")),
        ("memory", size.memory, (" B", " kB", " MB", " GB", " TB")),
        ("FLOPs", size.flops, ("",)),
    ):
        parts = (f"{name.replace('_', ' ')} {_scaled(n, units)}" for name, n in figures.items())
        out.print(f"{title:<12}{', '.join(parts)}")


def estimate(recipe: Recipe) -> Estimate:
    """Memory is that of the parameters' state, without activations."""
    from k3.model.size import measure

    size, pretrain = measure(recipe.model), recipe.pretrain
    stored = size.total + size.mtp + size.vision
    flops = sum(
        phase.steps * pretrain.batch_tokens * size.flops_per_token(phase.context)
        for phase in pretrain.phases
    )
    return Estimate(
        {"total": size.total, "active": size.active, "mtp": size.mtp, "vision": size.vision},
        {"bf16_weights": 2 * stored, "training_state": TRAINING_BYTES * stored},
        {"per_token": size.flops_per_token(pretrain.phases[0].context), "pretraining": flops},
    )


def _scaled(number: float, units: tuple[str, ...]) -> str:
    power = sum(number >= 1000**k for k in range(1, len(units)))
    return f"{number / 1000**power:.4g}{units[power]}"
