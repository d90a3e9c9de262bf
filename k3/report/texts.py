"""The data's funnel and sources, and the model's transcripts."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from k3.records.results import Results, Transcript, Turn
from k3.report.account import Account
from k3.report.markup import Content, Html, card, count, table, tag

SHOWN_CHARACTERS = 4000


def data(account: Account) -> Iterator[Html]:
    for funnel in account.funnels:
        note = "The records that each step leaves. Open a reason for examples."
        yield card(f"Funnel: {funnel['source']}", note, _funnel(funnel), span=12)
    if account.sources:
        rows = [
            (s.path, f"{len(s.files):,}", count(s.bytes), tag("code", s.digest))
            for s in account.sources
        ]
        listed = table(("source", "files", "bytes", "digest"), rows, ("files", "bytes"))
        note = "SHA-256 over the files' names and digests, which k3 lineage --json lists."
        yield card("Source files", note, listed, span=12)


def transcripts(results: Results) -> Iterator[Html]:
    by_domain = sorted(results.transcripts, key=lambda transcript: transcript.domain)
    for domain, own in groupby(by_domain, lambda transcript: transcript.domain):
        yield card(domain, "", (_transcript(each, i == 0) for i, each in enumerate(own)))


def _funnel(funnel: dict[str, Any]) -> Html:
    def row(name: str, kept: int, why: Content) -> Html:
        share = f"width:{100 * kept / max(funnel['records'], 1):.1f}%"
        bar = tag("div.track", tag("div", style=share))
        return tag("div.step", tag("b", name), bar, tag("span.right", f"{kept:,}"), tag("div", why))

    def reasons(step: dict[str, Any]) -> Iterator[Html]:
        for dropped in step["dropped"]:
            examples = (
                (
                    tag("p", f"{e['file']}:{e['line']} {e['note']}"),
                    e["text"] and tag("pre", e["text"]),
                )
                for e in dropped["examples"]
            )
            summary = tag("summary", f"dropped {dropped['records']:,}: {dropped['reason']}")
            yield tag("details", summary, examples)
        if changed := ", ".join(f"{what} {n:,}" for what, n in step["changed"].items()):
            yield tag("p", f"changed: {changed}")

    steps = (row(step["step"], step["kept"], reasons(step)) for step in funnel["steps"])
    return tag("div.funnel", row("records", funnel["records"], None), steps)


def _transcript(transcript: Transcript, first: bool) -> Html:
    reward = tag(
        f"span.badge.{'good' if transcript.reward > 0 else 'bad'}",
        f"reward {transcript.reward:.3g}",
    )
    about = f"{transcript.env} · {transcript.effort} · {transcript.tokens:,} tokens "
    turns = map(_turn, transcript.turns)
    return tag(
        "details.transcript", tag("summary", about, reward), turns, open="" if first else None
    )


def _turn(turn: Turn) -> Html:
    return tag(
        "div.turn.own" if turn.role == "assistant" else "div.turn",
        tag("b", turn.role),
        turn.thinking.strip() and tag("pre.thinking", _cut(turn.thinking)),
        turn.text.strip() and tag("pre", _cut(turn.text)),
    )


def _cut(text: str) -> str:
    if (over := len(text) - SHOWN_CHARACTERS) <= 0:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[{over:,} characters left out]\n{text[-half:]}"
