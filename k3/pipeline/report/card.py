"""The model card."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import RepoCard

from k3.checkpoint import hub, published
from k3.checkpoint.description import read_description
from k3.model.size import measure
from k3.pipeline.report.summary import base_name
from k3.records.manifest import Manifest
from k3.records.results import Gain, Results, findings_table

_K3 = """\
{what} of {size.total:,} parameters, {size.active:,} of them active for a token, in
{size.config.layers} layers{vision}.{packed}"""
_WITH_K3 = """\
```python
import k3

model = k3.load("path/to/this/folder")
```"""
_WITH_TRANSFORMERS = """\
```python
from transformers import pipeline

chat = pipeline("text-generation", "path/to/this/folder")
print(chat([{"role": "user", "content": "Hello"}])[0]["generated_text"][-1]["content"])
```"""
_LICENCE_KEYS = ("license", "license_name", "license_link")
_TRAINING = {
    "sft": "supervised fine-tuning",
    "dpo": "DPO",
    "rl": "reinforcement learning",
    "distill": "multi-teacher on-policy distillation",
}


def write_card(
    folder: Path,
    name: str,
    ancestry: Sequence[Manifest],
    results: Results | None = None,
    base_card: str = "",
    source: Path | None = None,
) -> None:
    """Describes the checkpoint in `folder`, as its README. `base_card` is its base's.

    `source` has the model's config, if the folder's own is of a form that k3 does not read.
    """
    source = source or folder
    metadata, parts = _published(source, folder) if hub.is_published(source) else _k3(source)
    if base := next((manifest for manifest in ancestry if manifest.stage == "base"), None):
        licence = _licence(base_card)
        metadata |= licence | (
            {"base_model": base.config["name"]} if base.config.get("name") else {}
        )
        parts.insert(0, _origin(base, licence, ancestry))
    parts += _results(results or Results())
    stages = (
        (m.stage, f"`{m.key}`", ", ".join(a.partition("/")[0] for a in m.parents.values()))
        for m in ancestry
    )
    parts += ["## Lineage", _table(("stage", "key", "parents"), stages)]
    head = yaml.safe_dump(metadata, sort_keys=False, default_flow_style=None)
    text = "\n\n".join([f"---\n{head}---", f"# {name}", *parts])
    (folder / "README.md").write_text(f"{text}\n", encoding="utf-8")


def _k3(folder: Path) -> tuple[dict[str, Any], list[str]]:
    description = read_description(folder)
    size, departures = measure(description.model), ", ".join(description.model.departures)
    metadata = {
        "library_name": "k3" if description.model.foreign_parts else "transformers",
        "pipeline_tag": "image-text-to-text" if size.vision else "text-generation",
        "tags": ["kimi-k3-variant" if departures else "kimi-k3"],
    }
    about = _K3.format(
        what=f"A variant of Kimi K3 (it has {departures})" if departures else "A Kimi K3 model",
        size=size,
        vision=f", and a vision tower of {size.vision:,}" if size.vision else "",
        packed=" Its routed experts are packed as MXFP4." if description.packed else "",
    )
    return metadata, [about, _WITH_K3]


def _published(source: Path, folder: Path) -> tuple[dict[str, Any], list[str]]:
    total, active = published.parameter_counts(source)
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["k3"]}
    about = (
        f"A {_cell(str(hub.read_options(source).get('model_type')))} model of {total:,} parameters"
    )
    about += f", {active:,} of them active for a token." if active < total else "."
    if (folder / "eagle3").is_dir():
        about += " `eagle3/` holds a draft for speculative decoding."
    if not published.is_packed(folder):
        return metadata, [about, _WITH_TRANSFORMERS]
    about += " Its MLPs are packed as MXFP4; `k3 export` unpacks them for plain `transformers`."
    return metadata, [about, _WITH_K3]


def _licence(card: str) -> dict[str, Any]:
    try:
        stated = RepoCard(card, ignore_metadata_errors=True).data.to_dict() if card else {}
    except (ValueError, yaml.YAMLError):
        # The card then says that the licence is not known.
        return {}
    return {key: stated[key] for key in _LICENCE_KEYS if stated.get(key)}


def _origin(base: Manifest, licence: dict[str, Any], ancestry: Sequence[Manifest]) -> str:
    name, _, revision = base_name(base.config).partition("@")
    kinds = {manifest.stage.partition("-")[0] for manifest in ancestry}
    *others, last = [words for kind, words in _TRAINING.items() if kind in kinds] or [""]
    how = " and ".join(filter(None, [", ".join(others), last]))
    text = f"Made with k3 from {_cell(name)}" + (f", at revision `{revision}`" if revision else "")
    text += f", by {how}." if how else "."
    if named := licence.get("license_name") or licence.get("license"):
        return f"{text} The base's licence is {_cell(str(named))}."
    return f"{text} No licence was found in the base's card: check its terms before you share this."


def _results(results: Results) -> list[str]:
    parts = []
    if overall := [gain for gain in results.gains if gain.stage == "release"]:
        parts += [f"## Against {overall[0].over}", "Greedy and paired, on held-out data."]
        parts.append(_table(Gain.COLUMNS, (gain.cells() for gain in overall)))
    if results.findings:
        own = "release" if any(f.stage == "release" for f in results.findings) else "distill"
        note = (
            "On held-out data, with 95% intervals. Success is sampled at temperature 1 unless "
            f"marked greedy.\nThe `{own}` rows describe this model, and the others its stages."
        )
        parts += ["## Results", note, _table(*findings_table(results.findings))]
    if results.verdicts:
        gates = ((v.gate, v.measured, "yes" if v.passed else "NO") for v in results.verdicts)
        parts += ["## Gates", _table(("gate", "value", "passed"), gates)]
    return parts


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(_cell, cells))} |" for cells in lines)


def _cell(text: str) -> str:
    """An environment's name must neither end its cell nor become markup."""
    return re.sub(r"[|\[]|<(?=\S)(?!=)", r"\\\g<0>", " ".join(text.split()))
