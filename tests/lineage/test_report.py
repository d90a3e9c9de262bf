import dataclasses
import math
import re
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import flytekit
import mlflow
import pytest

from k3.config import load_site
from k3.config.tasks import DOMAINS, EFFORTS
from k3.data.report import RecordOrigin, Tally, write_report
from k3.lineage.log import CurvePoint
from k3.pipeline.models import find_run
from k3.pipeline.report import charts
from k3.pipeline.report.charts import Dot, Series
from k3.pipeline.report.page import curves, render
from k3.pipeline.report.summary import RunSummary
from k3.pipeline.run import Plan, Run
from k3.records.results import Finding, Mix, NeedleCell, Results, Score, Transcript, Turn, Verdict
from k3.tasks.task import show_report

MARKUP = '"></svg></pre><img src=//x onerror=alert(1)><script>1</script>&lt;'
TAGS = {"html", "head", "meta", "title", "style", "body", "main", "header", "section", "div", "p"}
TAGS |= {"h1", "h2", "h3", "span", "b", "small", "figure", "figcaption", "details", "summary"}
TAGS |= {"pre", "code", "table", "tr", "th", "td", "dl", "dt", "dd", "nav", "a", "ul", "li"}
TAGS |= {"svg", "g", "rect", "line", "path", "polyline", "circle", "text"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append((self.tags[-1][0] if self.tags else "", text))

    def of(self, tag):
        return [text for own, text in self.texts if own == tag]


def share(value, stage="distill", measure="success"):
    return Finding(stage, measure, value, 50, value * 0.9, value * 1.1, percent=True)


def results(text):
    scores = [
        Score(subject, domain, effort, share(0.2 + s / 5 + e / 10), share(10 + 20 * e))
        for s, subject in enumerate(("sft", "specialist", "student"))
        for domain in DOMAINS
        for e, effort in enumerate(EFFORTS)
    ]
    turns = (Turn("user", text), Turn("assistant", text + "\x00\u202e", thinking=text))
    return Results(
        findings=(share(0.01, "quantize", text), share(math.nan)),
        scores=tuple(scores),
        needle=tuple(NeedleCell(n, d, share(0.5)) for n in (64, 128) for d in (0.0, 1.0)),
        acceptance=(share(0.8), share(0.6)),
        mixes=(Mix("1 attention", (1.0,)), Mix(text, (0.25, 0.75))),
        expert_loads=((30, 10), (0, 0)),
        transcripts=(Transcript("general", text, "low", 1.0, 12, turns),),
        verdicts=(Verdict(text, None, False),),
    )


@pytest.fixture
def page_with(whole, monkeypatch):
    """The whole run's page, as if its evaluation had found this."""

    def page_with(found):
        monkeypatch.setattr("k3.pipeline.report.summary.results_of", lambda *_: found)
        return render(whole.store, whole.first)

    return page_with


def test_a_run_leaves_one_page_in_k3_home_in_mlflow_and_as_the_deck(whole, cli, tmp_path):
    page = (whole.home / "reports" / f"{whole.first.id}.html").read_text("utf-8")
    files = whole.client.get_run(whole.first.mlflow_run_id).info.artifact_uri
    assert mlflow.artifacts.load_text(f"{files}/report.html") == page
    asked = cli(whole, "report", "--out", tmp_path / "new" / "mine.html", "--json")
    assert Path(asked["path"]).read_text("utf-8") == page and asked["id"] == whole.first.id

    plan = Plan(recipe=None, site=load_site(whole.site), wanted={})
    show_report(Run(id=whole.first.id, plan=plan, site_name=""))
    [_, (tag, attributes)] = Page(flytekit.current_context().decks.pop().html).tags
    assert (tag, attributes["srcdoc"]) == ("iframe", page)


def test_every_part_is_drawn_from_the_results(page_with):
    page = Page(page_with(results("plain")))
    titles = {"Pretraining loss", "SFT loss", "Draft loss", "Expert loads", "AttnRes weights"}
    titles |= {"Needle retrieval", "Quantization loss", "Draft acceptance", "Source files", "Gates"}
    for domain in DOMAINS:
        titles |= {f"RL: {domain}", f"Success: {domain}", f"Success against tokens: {domain}"}
    assert titles <= set(page.of("h3")) and "Transcripts" in page.of("h2")
    hints = page.of("title")
    assert "1.50 × the mean" in hints and "plain reads block 1: 0.750" in hints
    assert hints.count("student at max: 80.0% (72.0% to 88.0%, n = 50); 50 tokens") == 6
    assert "failed 1 of 1 gates" in page.of("h2")[0] and "80%" in page.of("b")


def test_a_model_s_and_a_user_s_text_stays_text(page_with, lab):
    def funnel(job):
        tally = Tally(records=2, kept=1)
        tally.drop("quality", MARKUP, RecordOrigin(MARKUP, 1), MARKUP + "\ud800", MARKUP)
        write_report(job.out, "report", {MARKUP: tally})

    lab.during["data"] = funnel
    lab.corpus = lab.corpus.rename(lab.corpus.with_name("<img src=x>"))
    own = render(lab.store, lab.run(until="data"))
    assert str(lab.corpus) in Page(own).of("td") and "width:50.0%" in own
    for html, shown in ((own, 3), (page_with(results(MARKUP)), 6)):
        page = Page(html.encode().decode())
        assert {tag for tag, _ in page.tags} <= TAGS
        names = {name for _, attributes in page.tags for name in attributes}
        assert not any(name == "src" or name.startswith("on") for name in names)
        links = [attributes["href"] for _, attributes in page.tags if "href" in attributes]
        assert links == [f"#{own['id']}" for _, own in page.tags if "id" in own]
        assert sum(MARKUP in text for _, text in page.texts) >= shown
        assert not re.search(r"url\(|@import|[\x00\u202e]", html)


def test_a_run_that_broke_off_shows_its_cache_hits_and_the_curve_so_far(lab, cli, capsys):
    lab.run(until="data")
    lab.during["pretrain-2"] = lambda job: 1 / 0
    with pytest.raises(ZeroDivisionError):
        lab.run(until="sft")
    page = Page(Path(cli(lab, "report").strip()).read_text("utf-8"))
    nodes = [a["class"].split()[1] for _, a in page.tags if a.get("class", "").startswith("node")]
    assert nodes == ["cached", *["made"] * 3, "begun", *["waiting"] * 3]
    assert "4 of 8 stages finished" in page.of("h2")[0]
    # The second phase goes on where the first ended.
    assert "training at 6: 2" in page.of("title") and "Expert loads" not in page.of("h3")
    with pytest.raises(SystemExit, match="2"):
        cli(lab, "report", "--out", lab.corpus)
    assert "Is a directory" in capsys.readouterr().err

    lab.store.volume.write(f"runs/{find_run(lab.store).id}/data.json", "{")
    with pytest.raises(SystemExit, match="2"):
        cli(lab, "report")
    assert "data.json is damaged" in capsys.readouterr().err


def test_the_page_of_the_full_model_stays_small(page_with):
    rng = Random(0)
    loads = tuple(tuple(rng.random() for _ in range(896)) for _ in range(92))
    mixes = tuple(Mix(f"{i} MLP", (1 / (i // 24 + 1),) * (i // 24 + 1)) for i in range(187))
    assert len(page_with(Results(expert_loads=loads, mixes=mixes))) < 1_200_000


@pytest.mark.parametrize("seed", range(20))
def test_a_point_lies_where_the_axes_labels_say(seed):
    rng = Random(seed)
    size, shift = 10 ** rng.uniform(-2, 2), rng.uniform(-1, 1)
    dots = [Dot(step, size * (rng.random() + shift)) for step in range(1, rng.randint(6, 20))]
    svg = ElementTree.fromstring(charts.lines([Series("", "blue", dots)], "step"))
    labels = [float(text.text) for text in svg.iterfind(".//text[@class='end']")]
    heights = [float(line.get("y1")) for line in svg.iterfind(".//line[@class='grid']")]
    slope = (heights[-1] - heights[0]) / (labels[-1] - labels[0])
    assert slope < 0 and all(a < b for a, b in pairwise(labels))
    for dot, circle in zip(dots, svg.iter("circle"), strict=True):
        expected = heights[0] + slope * (dot.y - labels[0])
        assert float(circle.get("cy")) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    "values", [[0], [5, 5], [-1e-12, 0], [math.nan, 1e300, -math.inf], [math.nan]]
)
def test_a_flat_or_diverged_curve_is_drawn_without_its_gaps(whole, values):
    points = [CurvePoint(step, value, 1) for step, value in enumerate(values, 1)]
    own = {"sft": {"loss": points}, "rl-agent-max": {"success": points}}
    html = "".join(curves(dataclasses.replace(RunSummary.of(whole.store, whole.first), curves=own)))
    assert html.count("<circle") == 2 * sum(map(math.isfinite, values))
    assert not re.search(r"\b(nan|inf)\b", html)
