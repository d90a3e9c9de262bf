"""The model card."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from k3.checkpoint.description import read_description
from k3.model.size import measure
from k3.records.manifest import Manifest
from k3.records.results import Finding, Results

_HEAD = """\
---
library_name: {library}
pipeline_tag: {kind}
tags: [{tag}]
---

# {name}

{what} of {size.total:,} parameters, {size.active:,} of them active for a token, in
{size.config.layers} layers{vision}.{packed}

```python
import k3

model = k3.load("path/to/this/folder")
```"""

_RESULTS = """\
## Results

On held-out data, with 95% intervals. Success is sampled at temperature 1 unless marked greedy.
The `distill`, `quantize` and `draft` rows describe this model, and the others its ancestors."""


def write_card(
    folder: Path, name: str, ancestry: Sequence[Manifest], results: Results | None = None
) -> None:
    """Describes the checkpoint in `folder`, as its README."""
    description = read_description(folder)
    size, departures = measure(description.model), ", ".join(description.model.departures)
    parts = [
        _HEAD.format(
            name=name,
            what=f"A variant of Kimi K3 (it has {departures})" if departures else "A Kimi K3 model",
            tag="kimi-k3-variant" if departures else "kimi-k3",
            library="k3" if description.model.foreign_parts else "transformers",
            size=size,
            kind="image-text-to-text" if size.vision else "text-generation",
            vision=f", and a vision tower of {size.vision:,}" if size.vision else "",
            packed=" Its routed experts are packed as MXFP4." if description.packed else "",
        )
    ]
    if results and results.findings:
        parts += [_RESULTS, _table(Finding.COLUMNS, (row.cells() for row in results.findings))]
    if results and results.verdicts:
        gates = (
            (v.gate, "none" if v.value is None else f"{v.value:.4g}", "yes" if v.passed else "NO")
            for v in results.verdicts
        )
        parts += ["## Gates", _table(("gate", "value", "passed"), gates)]
    stages = (
        (m.stage, f"`{m.key}`", ", ".join(a.partition("/")[0] for a in m.parents.values()))
        for m in ancestry
    )
    parts += ["## Lineage", _table(("stage", "key", "parents"), stages)]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(_cell, cells))} |" for cells in lines)


def _cell(text: str) -> str:
    """An environment's name must neither end its cell nor become markup."""
    return re.sub(r"[|\[]|<(?=\S)(?!=)", r"\\\g<0>", " ".join(text.split()))
