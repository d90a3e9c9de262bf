"""What `k3 plan` says. Its JSON is a `Forecast`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from k3.checkpoint import gguf
from k3.config import load_site
from k3.config.compute import Compute, objections
from k3.config.model import ModelConfig
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.errors import UserError
from k3.pipeline.checks import check_model, starting_folder, starting_model
from k3.pipeline.graph import stages
from k3.pipeline.planning import cached, hub_sources, plan_lifecycle, with_base_found
from k3.pipeline.report.terminal import console, table
from k3.pipeline.sizing.cost import capacity, peak_rate
from k3.pipeline.sizing.estimate import Need, StageEstimate, Start, in_units, need
from k3.pipeline.sizing.proposals import MESH_KEYS, as_yaml, overrides, propose
from k3.records.storage import StoreFault

REFERENCE = "cluster"
"""The site for whose GPUs meshes are proposed, if a CPU cannot hold the run."""
TRAINING_BYTES = {"muon": 12, "adamw": 16}
"""An fp32 weight, its gradient, and Muon's momentum or AdamW's two moments."""


@dataclass(frozen=True)
class StageForecast:
    name: str
    key: str | None
    cached: bool
    parents: list[str]
    devices: int | None = None
    memory: dict[str, int] | None = None
    fits: bool | None = None
    traffic: dict[str, int] | None = None
    seconds: float | None = None
    step_seconds: dict[str, float] | None = None
    """Of one optimiser step: computing, and traffic that is exposed or hidden."""


@dataclass(frozen=True)
class Proposal:
    yaml: str
    """A site's `compute` for these stages."""
    devices: int
    stages: list[str]
    per_device: int
    seconds: float | None
    gpu_hours: float | None
    mesh: dict[str, int]
    estimates: list[StageForecast]
    """Of the stages, on this mesh."""


@dataclass(frozen=True)
class Forecast:
    recipe: str
    stages: list[StageForecast]
    parameters: dict[str, int]
    memory: dict[str, int | None]
    flops: dict[str, float]
    seconds: float | None
    gpu_hours: float | None
    fits: bool | None
    proposal: Proposal | None
    """The one of `proposals` that is for the most stages."""
    warnings: list[str]
    proposals: list[Proposal] = field(default_factory=list)
    site_yaml: str | None = None
    """All of them, to paste into the site."""


def forecast(recipe: Recipe, site: Site, until: str, *, online: bool = False) -> Forecast:
    unread, warnings = [] if online else hub_sources(recipe), []
    try:
        with_base_found(recipe, site)
    except (UserError, StoreFault) as error:
        if online or not (recipe.base and "/" in (recipe.base.name or "")):
            raise
        unread.append(recipe.base.source)
        sized = "K3's known shape is" if starting_model(recipe, None) else "nothing is"
        warnings.append(f"{sized} sized, since the base was not found: {error}")
    plan = plan_lifecycle(recipe, site, until, unread=unread)
    if unread:
        warnings.append(
            f"{len(unread)} inputs on the Hugging Face Hub were not read, so no stage that needs "
            "one counts as cached; --online reads them, as `k3 run` does before it starts"
        )
    try:
        keys = {name: found.key for name, found in cached(plan).items()}
    except StoreFault as error:
        keys = {}
        warnings.append(f"no stage counts as cached, since {error}")
    steps = plan.steps()
    parents = {name: [*step.stage.parents.values()] for name, step in steps.items()}
    parents = {name: list[str]() for name in plan.given} | parents
    folder = None if recipe.base and recipe.base.source in unread else starting_folder(plan)
    if folder:
        check_model(recipe, site, folder, [step.stage for step in steps.values()])
    if (start := starting_model(recipe, folder)) is None:
        listed = [_stage(name, keys.get(name), own, None) for name, own in parents.items()]
        return Forecast(recipe.name, listed, {}, {}, {}, None, None, None, None, warnings)

    room, peak = capacity(site, "training"), peak_rate(site)
    estimate = StageEstimate(recipe, start, site, plan.wanted.keys() - keys.keys(), peak)
    needs, size, pretrain = estimate.needs, estimate.model, recipe.pretrain
    stored = sum(size.parameters[part] for part in ("total", "mtp", "vision"))
    misfit, model = estimate.misfit(), start.shape

    if misfit:
        warnings.append(f"{misfit}, so `k3 run` would refuse")
    engine = site.compute.engine
    if isinstance(model, ModelConfig) and (causes := objections(model, engine.vllm)):
        effect = (
            "`k3 run` would refuse" if engine.name == "vllm" else "only the built-in engine can"
        )
        warnings.append(f"vLLM cannot run this shape, so {effect}: {'; '.join(causes)}")
    if isinstance(model, ModelConfig) and (causes := gguf.objections(model)):
        warnings.append(f"llama.cpp cannot run this shape, so it has no GGUF: {'; '.join(causes)}")
    proposals, site_yaml = _proposals(recipe, start, estimate)
    if room and (left := [n for n in needs if all(n not in own.stages for own in proposals)]):
        warnings.append(f"no mesh was found that fits {', '.join(left)}")
    if room is None or peak is None:
        warnings.append("the GPU is elsewhere: give the site hardware.memory and hardware.tflops")
    return Forecast(
        recipe=recipe.name,
        stages=[
            _stage(name, keys.get(name), own, needs.get(name)) for name, own in parents.items()
        ],
        parameters=size.parameters,
        memory={
            "bf16_weights": 2 * stored,
            "training_state": TRAINING_BYTES["adamw" if recipe.base else "muon"] * stored,
            "per_device": max((need.memory.total for need in needs.values()), default=None),
            "capacity": room,
        },
        flops={
            "per_token": size.flops_per_token(pretrain.phases[0].context if pretrain else 0),
            "pretraining": sum(
                phase.steps * pretrain.batch_tokens * size.flops_per_token(phase.context)
                for phase in pretrain.phases
            )
            if pretrain
            else 0,
        },
        seconds=_seconds(needs) if peak else None,
        gpu_hours=_gpu_hours(needs, site.compute) if peak else None,
        fits=False if misfit else None if room is None else True,
        proposal=max(proposals, key=lambda own: len(own.stages), default=None),
        warnings=warnings,
        proposals=proposals,
        site_yaml=site_yaml,
    )


def _stage(name: str, key: str | None, parents: list[str], own: Need | None) -> StageForecast:
    if own is None:
        return StageForecast(name, key, key is not None, parents)
    memory, traffic = (vars(part) | {"total": part.total} for part in (own.memory, own.traffic))
    step = vars(own.step) | {"total": own.step.total} if own.step else None
    return StageForecast(
        name, key, False, parents, own.devices, memory, own.fits, traffic, own.seconds, step
    )


def _proposals(
    recipe: Recipe, start: Start, estimate: StageEstimate
) -> tuple[list[Proposal], str | None]:
    chosen, heading, graph = propose(estimate), "", stages(recipe)
    if estimate.site.compute.device == "cpu" and chosen.keys() != estimate.loads.keys():
        # From one GPU upwards, so that a model which needs no cluster is given none.
        alone = load_site(REFERENCE, ["compute.parallel={data: 1, expert: 1, nodes: 1}"])
        estimate = StageEstimate(recipe, start, alone, estimate.loads, peak_rate(alone))
        chosen, heading = propose(estimate), f"extends: {REFERENCE}\n"
    proposals = []
    for compute in {repr(compute): compute for compute in chosen.values()}.values():
        needs = {}
        for name in (name for name, own in chosen.items() if own == compute):
            site = estimate.sites[name].model_copy(update={"compute": compute})
            needs[name] = need(estimate.model, estimate.loads[name], site, estimate.peak_on(site))
        proposals.append(
            Proposal(
                yaml=f"{heading}compute: {overrides(compute, estimate.site)}",
                devices=max(own.devices for own in needs.values()),
                stages=list(needs),
                per_device=max(own.memory.total for own in needs.values()),
                seconds=_seconds(needs) if estimate.peak else None,
                gpu_hours=_gpu_hours(needs, compute) if estimate.peak else None,
                mesh=compute.parallel.model_dump(include=MESH_KEYS),
                estimates=[
                    _stage(name, None, [*graph[name].parents.values()], own)
                    for name, own in needs.items()
                ],
            )
        )
    is_new = heading or any(c != estimate.sites[name].compute for name, c in chosen.items())
    return proposals, heading + as_yaml(chosen, estimate.site, graph) if is_new else None


def _seconds(needs: Mapping[str, Need]) -> float:
    return sum(need.seconds or 0 for need in needs.values())


def _gpu_hours(needs: Mapping[str, Need], compute: Compute) -> float:
    if compute.device == "cpu":
        return 0.0
    return sum(need.devices * (need.seconds or 0) for need in needs.values()) / 3600


def print_forecast(forecast: Forecast) -> None:
    figures = ("devices", "memory", "traffic a step", "time")
    rows = table("stage", "state", "after", *figures, right=figures)
    for stage in forecast.stages:
        after = stage.parents
        state = "cached" if stage.cached else "too large" if stage.fits is False else "to run"
        cells = ["", "", "", ""]
        if stage.memory and stage.traffic:
            sizes = (in_units(part["total"]) for part in (stage.memory, stage.traffic))
            cells = [f"{stage.devices:,}", *sizes, _duration(stage.seconds)]
        shown = ", ".join(after if len(after) <= 2 else [after[0], f"{len(after) - 1} more"])
        rows.add_row(stage.name, state, shown, *cells, style="red" if stage.fits is False else None)
    out = console()
    out.print(rows)

    lines = [
        ("parameters", _listed(forecast.parameters, ("", "K", "M", "B", "T"))),
        ("FLOPs", _listed(forecast.flops, ("",))),
        ("memory", _listed(forecast.memory)),
    ]
    if sized := {stage.name: stage.memory for stage in forecast.stages if stage.memory}:
        name = max(sized, key=lambda name: sized[name]["total"])
        parts = {part: size for part, size in sized[name].items() if part != "total"}
        lines.append(("peak", f"in {name}: {_listed(parts)}"))
        lines.append(("time", _cost(forecast.seconds, forecast.gpu_hours)))
    for title, text in (*lines, *(("warning", warning) for warning in forecast.warnings)):
        if text:
            out.print(f"{title:<12}{text}", soft_wrap=True)
    if forecast.site_yaml:
        _print_proposals(forecast.proposals, forecast.site_yaml)


def _print_proposals(proposals: Sequence[Proposal], site_yaml: str) -> None:
    figures = ("devices", "memory", "step", "exposed traffic", "time")
    rows = table("on the proposed meshes", *figures, right=figures)
    for stage in (stage for proposal in proposals for stage in proposal.estimates):
        assert stage.memory
        step, cells = stage.step_seconds, ["", ""]
        if step:
            cells = [_duration(step["total"]), f"{step['exposed'] / step['total']:.0%}"]
        size = in_units(stage.memory["total"])
        rows.add_row(stage.name, f"{stage.devices:,}", size, *cells, _duration(stage.seconds))
    out = console()
    out.print(rows)
    if all(own.seconds is not None for own in proposals):
        hours = sum(own.gpu_hours or 0 for own in proposals)
        out.print(f"{'time':<12}{_cost(sum(own.seconds or 0 for own in proposals), hours)}")
    out.print(f"\n# For the site's file:\n{site_yaml}", soft_wrap=True, end="")


def _listed(figures: Mapping[str, float | None], *units: tuple[str, ...]) -> str:
    named = ((name.replace("_", " "), n) for name, n in figures.items())
    return ", ".join(f"{name} {in_units(n, *units)}" for name, n in named if n)


def _cost(seconds: float | None, gpu_hours: float | None) -> str:
    return _duration(seconds) + (f", {gpu_hours:,.0f} GPU-hours" if gpu_hours else "")


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"
