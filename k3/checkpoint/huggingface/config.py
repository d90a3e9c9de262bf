"""config.json as `transformers` holds it. The model itself reads the file, not these."""

# mypy: allow-untyped-calls

import importlib
from typing import Any

from transformers import PreTrainedConfig


class K3TextConfig(PreTrainedConfig):
    model_type = "kimi_linear"

    def __post_init__(self, **options: Any) -> None:
        options.pop("experts_implementation", None)
        super().__post_init__(**options)
        # Configs are registered in the midst of the library's own imports, too early for models.
        importlib.import_module("k3.checkpoint.huggingface.model")


class K3Config(PreTrainedConfig):
    model_type = "kimi_k3"
    sub_configs = {"text_config": K3TextConfig}

    def __post_init__(self, **options: Any) -> None:
        self.text_config = K3TextConfig(**options.pop("text_config", {}))
        super().__post_init__(**options)
