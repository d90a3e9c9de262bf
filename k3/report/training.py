"""The training stages' curves."""

from collections.abc import Iterator

from k3.config.tasks import DOMAINS, EFFORTS
from k3.report.account import Account
from k3.report.charts import Dot, Series, lines
from k3.report.markup import Html, card
from k3.stages.names import specialist_name


def curves(account: Account) -> Iterator[Html]:
    def dots(stage: str, metric: str) -> list[Dot]:
        return [Dot(p.step, p.mean) for p in account.curves.get(stage, {}).get(metric, ())]

    def single(stage: str, metric: str, x_name: str = "step") -> Html | None:
        return lines([Series("", "blue", dots(stage, metric))], x_name)

    # With the MTP layer, `loss` holds its term too, and cannot be set beside validation's.
    marks, loss = _pretraining(account, "next_token_loss", "loss")
    validation = Series("validation", "orange", _pretraining(account, "validation_loss")[1])
    pretraining = lines([Series("training", "blue", loss), validation], "step", span=8, marks=marks)
    if pretraining:
        note = "Nats a token. One cosine spans the phases, each marked with its context."
        yield card("Pretraining loss", note, pretraining, span=8)

    sft = [Series("training", "blue", dots("sft", "loss"))]
    sft.append(Series("validation", "orange", dots("sft", "validation_loss")))
    busiest = Series("", "blue", _pretraining(account, "busiest_expert")[1])
    cards = [("SFT loss", "Nats a token of the assistant's.", lines(sft, "step"))]
    for domain in DOMAINS:
        efforts = [Series(e, e, dots(specialist_name(domain, e), "success")) for e in EFFORTS]
        chart = lines(efforts, "round", percent=True)
        cards.append((f"RL: {domain}", "Each specialist's success while it trains.", chart))
    cards += [
        ("Reward model", "Loss on preference pairs.", single("reward-model", "loss")),
        (
            "Distillation",
            "KL from the teachers, nats an episode.",
            single("distill", "episode_kl", "round"),
        ),
        ("Draft loss", "−log of the acceptance rate.", single("draft", "loss")),
        (
            "Quantile Balancing",
            "The busiest expert's load over the mean.",
            lines([busiest], "pretraining step"),
        ),
    ]
    yield from (card(title, note, chart) for title, note, chart in cards if chart)


def _pretraining(account: Account, *metrics: str) -> tuple[list[tuple[float, str]], list[Dot]]:
    """Where each phase begins, and the first of `metrics` that was logged, through all phases."""
    marks, dots, offset = list[tuple[float, str]](), list[Dot](), 0
    settings = account.run.recipe.get("pretrain")
    phases = settings.get("phases") if isinstance(settings, dict) else None
    for index, phase in enumerate(phases if isinstance(phases, list) else ()):
        own = account.curves.get(f"pretrain-{index + 1}", {})
        if not (steps := max((curve[-1].step for curve in own.values() if curve), default=0)):
            continue
        marks.append((offset, str(phase.get("context", "") if isinstance(phase, dict) else "")))
        curve = next((own[metric] for metric in metrics if metric in own), [])
        dots += (Dot(offset + point.step, point.mean) for point in curve)
        offset += steps
    return marks, dots
