"""The run's stages as a graph: a column for each part of the life, read from top to bottom."""

from collections.abc import Iterator
from itertools import groupby

from k3.report.account import Account
from k3.report.charts import drawing, legend, width
from k3.report.markup import Content, Html, join, tag
from k3.stages.names import SPECIALISTS
from k3.stages.progress import clock

WIDE, TALL, ROW, TOP = 118, 42, 56, 26
PARTS = {
    "Data": ("data", "tokenizer", "pack", "import"),
    "Pretraining": ("pretrain",),
    "Cold start": ("sft", "reward", "budgets"),
    "Student": ("distill",),
    "Shipping": ("quantize", "draft", "evaluate", "release"),
}
TEACHERS = "teachers"
"""Stands for all specialists, whose thirty edges would hide the rest."""
STATES = {
    "made": "made by this run; the bar is its time",
    "cached": "found in the store",
    "begun": "begun",
    "waiting": "not reached",
}


def state(account: Account, stage: str) -> tuple[str, str]:
    """One of `STATES`, and the words for it."""
    if (outcome := account.run.outcomes.get(stage)) is None:
        return (
            ("begun", "not finished") if stage in account.run.begun else ("waiting", "not reached")
        )
    if not outcome.cached:
        return "made", duration(outcome.seconds)
    found = "reused" if outcome.reused else "cached"
    manifest = account.manifests.get(stage)
    return "cached", f"{found} ({duration(manifest.seconds)})" if manifest else found


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 59.95 else clock(seconds)


def graph(account: Account) -> Html:
    run = account.run
    columns = [(part, list(names)) for part, names in groupby(run.stages, _part)]
    pitch = min((width(12) - WIDE) / max(len(columns) - 1, 1), 1.5 * WIDE)
    places = {
        name: (column * pitch, TOP + row * ROW)
        for column, (_, names) in enumerate(columns)
        for row, name in enumerate(names)
    }
    boxes: dict[str, tuple[float, float, float, float]] = {
        name: (x, y, WIDE, TALL) for name, (x, y) in places.items()
    }
    frame = None
    if own := [place for name, place in places.items() if name in SPECIALISTS]:
        (left, top), (right, bottom) = min(own), (max(x for x, _ in own), max(y for _, y in own))
        x, y, w, h = boxes[TEACHERS] = (
            left - 5,
            top - 5,
            right - left + WIDE + 10,
            bottom - top + TALL + 10,
        )
        frame = tag("rect.frame", x=x, y=y, width=w, height=h, rx=10)
    heads = [tag("text.head", part, x=i * pitch + 2, y=12) for i, (part, _) in enumerate(columns)]
    edges = [_edge(boxes[parent], boxes[child]) for parent, child in _edges(account)]
    longest = max((outcome.seconds for outcome in run.outcomes.values()), default=0) or 1
    nodes = [_node(account, name, *place, longest) for name, place in places.items()]
    tall = max(y + h for _, y, _, h in boxes.values()) + 4
    states = {state(account, name)[0] for name in run.stages}
    key = legend((words, name) for name, words in STATES.items() if name in states)
    return join([drawing((width(12), tall), "stages", frame, heads, edges, nodes), key])


def _part(stage: str) -> str:
    first, _, rest = stage.partition("-")
    if stage in SPECIALISTS:
        return f"RL: {rest.partition('-')[0]}"
    return next((part for part, names in PARTS.items() if first in names), stage)


def _edges(account: Account) -> Iterator[tuple[str, str]]:
    """Without those that a longer way implies."""
    run = account.run
    parents = run.parents | {name: outcome.parents for name, outcome in run.outcomes.items()}
    direct: dict[str, set[str]] = {}
    for child, names in parents.items():
        for parent in names:
            if child in SPECIALISTS and parent in SPECIALISTS:
                yield parent, child
            elif parent in run.stages:
                source, target = (TEACHERS if n in SPECIALISTS else n for n in (parent, child))
                direct.setdefault(target, set()).add(source)

    def ancestors(name: str) -> set[str]:
        found, pending = set[str](), [name]
        while pending:
            fresh = direct.get(pending.pop(), set()) - found
            found |= fresh
            pending += fresh
        return found

    for child, own in direct.items():
        implied = {ancestor for parent in own for ancestor in ancestors(parent)}
        yield from ((parent, child) for parent in sorted(own - implied))


def _edge(source: tuple[float, ...], target: tuple[float, ...]) -> Content:
    (x, y, w, h), (to_x, to_y, _, _) = source, target
    if x == to_x and to_y - y == ROW:
        middle = x + w / 2
        route, tip = f"M{middle:g} {y + h:g}V{to_y - 4:g}", f"M{middle:g} {to_y:g}l-3.5-5h7z"
    else:
        start, end = (
            y + TALL / 2 + (h > TALL) * 5,
            TOP + TALL / 2 if to_y < TOP else to_y + TALL / 2,
        )
        # Within a column it passes the stages between on their left.
        out, bend = (x, x - 16) if x == to_x else (x + w, (x + w + to_x) / 2 - 2)
        turn = max(-6, min(6, (end - start) / 2))
        away = 6 if out > bend else -6
        route = (
            f"M{out:g} {start:g}H{bend + away:g}Q{bend:g} {start:g} {bend:g} {start + turn:g}"
            f"V{end - turn:g}Q{bend:g} {end:g} {bend + 6:g} {end:g}H{to_x - 4:g}"
        )
        tip = f"M{to_x:g} {end:g}l-5-3.5v7z"
    return tag("path.edge", d=route), tag("path.tip", d=tip)


def _node(account: Account, stage: str, x: float, y: float, longest: float) -> Html:
    kind, words = state(account, stage)
    outcome = account.run.outcomes.get(stage)
    share = outcome.seconds / longest if outcome and not outcome.cached else 0
    return tag(
        f"g.node.{kind}",
        tag("title", outcome.path if outcome else stage),
        tag("rect", x=x, y=y, width=WIDE, height=TALL, rx=6),
        tag("text.name", stage, x=x + 8, y=y + 16),
        tag("text", words, x=x + 8, y=y + 30),
        tag("rect.bar", x=x + 8, y=y + 34.5, width=share * (WIDE - 16), height=3, rx=1.5),
    )
