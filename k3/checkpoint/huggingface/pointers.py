"""What a checkpoint holds so that `transformers` finds our classes, and never takes its own."""

from pathlib import Path
from typing import Any

MODULE = "modeling_k3"
SOURCE = '''\
"""For `trust_remote_code=True`. The code is in the installed k3 package."""

from k3.checkpoint.huggingface.config import K3Config, K3TextConfig
from k3.checkpoint.huggingface.model import K3ForCausalLM, K3ForConditionalGeneration
'''
REFUSAL = "this is Kimi K3, not Kimi Linear: import k3 first, or pass trust_remote_code=True"


def options(*, vision: bool) -> dict[str, Any]:
    if vision:
        return _auto_map("K3Config", "K3ForConditionalGeneration")
    # A text-only K3 has Kimi Linear's model type, so the library's own class would take it and
    # ignore all that K3 added. That class rejects this value, and quotes it, as it is built.
    return _auto_map("K3TextConfig", "K3ForCausalLM") | {"experts_implementation": REFUSAL}


def write_module(folder: Path) -> None:
    (folder / f"{MODULE}.py").write_text(SOURCE)


def _auto_map(config: str, model: str) -> dict[str, Any]:
    classes = {"AutoConfig": config, "AutoModelForCausalLM": model}
    return {"auto_map": {auto: f"{MODULE}.{name}" for auto, name in classes.items()}}
