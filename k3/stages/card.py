"""The model card."""

from collections.abc import Iterable, Sequence

from k3.model.size import Size
from k3.records.finding import Finding
from k3.records.manifest import Manifest

_CARD = """\
---
library_name: transformers
pipeline_tag: {kind}
tags: [kimi-k3, mxfp4]
---

# {name}

A Kimi K3 model of {size.total:,} parameters, {size.active:,} of them active for a token, in
{size.config.layers} layers{vision}. Its routed experts are packed as MXFP4.

```python
import k3

model = k3.load("path/to/this/folder")
```

## Results

On held-out data, with 95% intervals. Success is sampled at temperature 1 unless marked greedy.
The `distill`, `quantize` and `draft` rows describe this model, and the others its ancestors.

{results}

## Lineage

{lineage}
"""


def model_card(
    name: str, size: Size, findings: Sequence[Finding], ancestry: Sequence[Manifest]
) -> str:
    stages = (
        (m.stage, f"`{m.key}`", ", ".join(a.partition("/")[0] for a in m.parents.values()))
        for m in ancestry
    )
    return _CARD.format(
        name=name,
        size=size,
        kind="image-text-to-text" if size.vision else "text-generation",
        vision=f", and a vision tower of {size.vision:,}" if size.vision else "",
        results=_table(Finding.COLUMNS, (finding.cells() for finding in findings)),
        lineage=_table(("stage", "key", "parents"), stages),
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
