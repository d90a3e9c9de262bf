"""The descriptions in MLflow's interface. Their links lead from a version back to its files."""

import re
from collections.abc import Iterable

from k3.lineage.update import REPORT, SOURCES, Release, RunIds, Update


class Notes:
    def __init__(self, experiment: str, update: Update, ids: RunIds) -> None:
        self._home, self._update, self._ids = f"#/experiments/{experiment}", update, ids

    def of_run(self) -> str:
        return f"Open {self._link('the report', None, REPORT)}."

    def of_stage(self, maker: str | None) -> str:
        """`maker` is the MLflow run that made an artifact which this one found in the store."""
        update, lines = self._update, []
        if update.parents:
            lines.append(f"Made from {self._links(update.parents.values())}.")
        if update.found:
            made = f"; [this run]({self._home}/runs/{maker}) has its curves" if maker else ""
            lines.append(f"Found in the store{made}.")
        if sources := [dataset for dataset in update.datasets if dataset.context == "source"]:
            lines.append(f"See {self._link('the digest of each file', update.stage, SOURCES)} in:")
            lines.append("\n".join(f"- {_text(s.url)}, `{s.digest}`" for s in sources))
        return "\n\n".join(lines)

    def of_version(self, release: Release, model_id: str) -> str:
        failed = release.gates_failed
        gates = (
            f"**Not promoted:** it failed {failed} of its gates." if failed else "No gate failed."
        )
        return (
            f"{gates} Open {self._link('the report', None, REPORT)} or "
            f"[the logged model]({self._home}/models/{model_id}).\n\n"
            f"Descends from {self._links(reversed(release.ancestors))}."
        )

    def _links(self, stages: Iterable[str]) -> str:
        return ", ".join(self._link(stage, stage) for stage in dict.fromkeys(stages))

    def _link(self, text: str, stage: str | None, file: str = "") -> str:
        if (run_id := self._ids.get(self._update.run, stage)) is None:
            return _text(text)
        return f"[{_text(text)}]({self._home}/runs/{run_id}{file and f'/artifacts/{file}'})"


def _text(text: str) -> str:
    """A user's path is no Markdown."""
    return re.sub(r"[^\w ./,=-]|_", lambda found: f"&#{ord(found[0])};", text)
