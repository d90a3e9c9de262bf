"""The page that Flyte's interface shows for a task: the run's report so far."""

import flytekit

from k3.artifacts.store import Store
from k3.launch.models import find_run
from k3.report.markup import tag
from k3.report.page import render
from k3.stages.run import Run


def show_report(run: Run) -> None:
    store = Store(run.plan.site.store_url)
    page = render(store, find_run(store, run.id))
    # In a frame, the report's style and the deck's own leave each other alone.
    frame = tag("iframe", srcdoc=page, sandbox="", style="width:100%;height:88vh;border:0")
    flytekit.Deck("report", frame)
