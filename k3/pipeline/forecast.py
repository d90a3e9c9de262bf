"""What `k3 plan` says. Its JSON is a `Forecast`."""

from collections.abc import Mapping
from dataclasses import dataclass

from k3.checkpoint import gguf
from k3.config.compute import Compute, objections
from k3.config.model import ModelConfig
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.errors import UserError
from k3.pipeline.checks import check_model, shape, starting_folder
from k3.pipeline.planning import cached, hub_sources, plan_lifecycle, with_base_found
from k3.pipeline.report.terminal import console, table
from k3.pipeline.sizing.cost import capacity, peak_rate
from k3.pipeline.sizing.estimate import Need, StageEstimate, as_yaml, in_units
from k3.records.storage import StoreFault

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


@dataclass(frozen=True)
class Proposal:
    yaml: str
    devices: int
    stages: list[str]
    per_device: int
    seconds: float | None
    gpu_hours: float | None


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
    warnings: list[str]


def forecast(recipe: Recipe, site: Site, until: str, *, online: bool = False) -> Forecast:
    unread, warnings = [] if online else hub_sources(recipe), []
    try:
        with_base_found(recipe, site)
    except UserError as error:
        if online or not (recipe.base and "/" in (recipe.base.name or "")):
            raise
        unread.append(recipe.base.source)
        warnings.append(f"nothing is sized, since the base was not found: {error}")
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
    if (model := shape(recipe, folder)) is None:
        listed = [_stage(name, keys.get(name), own, None) for name, own in parents.items()]
        return Forecast(recipe.name, listed, {}, {}, {}, None, None, None, None, warnings)

    room, peak = capacity(site, "training"), peak_rate(site)
    estimate = StageEstimate(recipe, model, site, plan.wanted.keys() - keys.keys(), peak)
    needs, size, pretrain = estimate.needs, estimate.model, recipe.pretrain
    stored = sum(size.parameters[part] for part in ("total", "mtp", "vision"))
    misfit, compute = estimate.misfit(), estimate.proposal()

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
    if hopeless := estimate.hopeless():
        warnings.append(f"no mesh helps {', '.join(hopeless)}: each device holds whole models")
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
        proposal=_proposal(estimate, compute, timed=peak is not None) if compute else None,
        warnings=warnings,
    )


def _stage(name: str, key: str | None, parents: list[str], need: Need | None) -> StageForecast:
    if need is None:
        return StageForecast(name, key, key is not None, parents)
    memory, traffic = (vars(part) | {"total": part.total} for part in (need.memory, need.traffic))
    return StageForecast(
        name, key, False, parents, need.devices, memory, need.fits, traffic, need.seconds
    )


def _proposal(estimate: StageEstimate, compute: Compute, *, timed: bool) -> Proposal:
    needs = {name: need for name, need in estimate.on(compute).items() if need.fits}
    return Proposal(
        yaml=as_yaml(compute),
        devices=compute.parallel.ranks,
        stages=list(needs),
        per_device=max(need.memory.total for need in needs.values()),
        seconds=_seconds(needs) if timed else None,
        gpu_hours=_gpu_hours(needs, compute) if timed else None,
    )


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
    if p := forecast.proposal:
        cost = _cost(p.seconds, p.gpu_hours)
        reach = f"{in_units(p.per_device)} each, for {len(p.stages)} of the stages"
        lines += [("proposal", p.yaml), ("", f"devices {p.devices:,}, {reach}: {cost}")]
    for title, text in (*lines, *(("warning", warning) for warning in forecast.warnings)):
        if text:
            out.print(f"{title:<12}{text}", soft_wrap=True)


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
